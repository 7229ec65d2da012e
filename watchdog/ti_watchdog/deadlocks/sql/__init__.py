"""Reads one SQL statement: what may be shown of it, and who in Airflow sends it."""
