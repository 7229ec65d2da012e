"""Watches Airflow's metadata database for lost task instances, orphaned triggers and deadlocks."""

__version__ = "0.2.0"
