"""Finds the database's deadlocks and explains them in Airflow's terms.

sources/ or pasted/ gives a text, innodb/ or postgresql/ parses it, sql/ masks and attributes each
statement in it, and explain/ writes the incident.
"""
