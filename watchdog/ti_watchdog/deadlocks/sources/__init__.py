"""Where deadlock reports and lock waits are read: the server, its log, a saved text."""
