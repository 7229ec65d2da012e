"""Carries each change of an incident from the store to stdout, a file and webhooks."""
