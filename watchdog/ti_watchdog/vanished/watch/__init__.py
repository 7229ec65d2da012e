"""The check that polls active runs. check.py has a poll's steps in order."""
