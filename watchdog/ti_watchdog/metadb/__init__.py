"""Read-only, time-limited access to Airflow's metadata database."""
