"""What the watchdog can see, what this Airflow is exposed to, and what to change."""
