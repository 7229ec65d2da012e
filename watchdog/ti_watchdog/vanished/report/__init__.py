"""Turns a loss into an incident: its outcome, its evidence and the way back. It reads nothing."""
