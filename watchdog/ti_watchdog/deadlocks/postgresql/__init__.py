"""Parses PostgreSQL's deadlock reports."""
