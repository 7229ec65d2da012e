"""Explains runs that are green without their work, red with no failed task, or can never end."""
