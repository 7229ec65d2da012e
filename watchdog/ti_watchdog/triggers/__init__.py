"""Finds triggers and deferred tasks that Airflow has lost track of."""
