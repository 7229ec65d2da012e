"""Where deadlock reports and lock waits are read: the server and its log."""
