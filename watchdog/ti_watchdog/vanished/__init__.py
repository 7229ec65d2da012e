"""Finds task instances that vanished from a run that lives on.

watch/ and audit/ choose the runs. From there the way only leads down: read/ fetches the evidence,
detect/ judges it, reconcile.py compares the verdict with what is stored, and report/ writes it up.
"""
