"""Each recipe against a plain loop that does the same work."""
