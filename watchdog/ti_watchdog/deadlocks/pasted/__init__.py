"""Undoes what terminals, editors, web pages and log services do to a deadlock report."""
