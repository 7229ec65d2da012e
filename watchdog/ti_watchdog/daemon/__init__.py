"""The long-running process: its wiring, its schedule and its own health."""
