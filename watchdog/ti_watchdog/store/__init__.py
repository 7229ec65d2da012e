"""The state directory: incidents, their delivery queue and what the checks save, in SQLite."""
