"""Turns a parsed report into an incident, with a signature and advice."""
