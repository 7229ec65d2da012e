"""One poll of each kind of server: which of its sources are read, and how often."""
