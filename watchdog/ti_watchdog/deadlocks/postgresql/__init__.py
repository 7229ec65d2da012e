"""What PostgreSQL tells about deadlocks."""
