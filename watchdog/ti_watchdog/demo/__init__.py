"""A simulated Airflow on SQLite: the only code that writes to an Airflow schema."""
