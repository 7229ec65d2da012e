"""Finds the database's deadlocks and explains them in Airflow's terms.

sources -> parser -> Report -> explain (masking, records, attribution, signatures) -> Incident
"""
