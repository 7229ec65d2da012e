"""Finds task instances that vanished from a run that lives on."""
