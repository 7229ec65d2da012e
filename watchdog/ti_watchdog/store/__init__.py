"""The state directory: incidents, their delivery queue and the checks' memory, in SQLite."""
