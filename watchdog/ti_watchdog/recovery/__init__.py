"""What `recover` does: find the damaged runs, and carry out their plans through Airflow's API."""
