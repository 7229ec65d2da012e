"""Looks for lost rows in past runs, which no poll has seen whole."""
