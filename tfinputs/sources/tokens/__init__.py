"""Token ids that lie end to end in files."""
