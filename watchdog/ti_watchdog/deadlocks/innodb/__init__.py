"""Parses InnoDB's deadlock reports."""
