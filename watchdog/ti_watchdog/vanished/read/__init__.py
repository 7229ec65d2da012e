"""The SQL of the check. Everything here returns plain values."""
