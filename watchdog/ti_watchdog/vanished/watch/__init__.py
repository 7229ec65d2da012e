"""The check that polls active runs. poll.py has a poll's steps in order."""
