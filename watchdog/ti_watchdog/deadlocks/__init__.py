"""Finds the database's deadlocks and explains them in Airflow's terms.

sources/ reads a text, innodb/ parses it, sql/ masks and attributes each statement in it, and
explain/ writes the incident.
"""
