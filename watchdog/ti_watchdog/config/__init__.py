"""Settings: their models, where they are read from, and the example file."""
