"""Incidents for people and programs: text, HTML, Markdown, CSV and JSON, anonymized or not."""
