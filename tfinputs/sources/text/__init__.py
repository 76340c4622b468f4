"""Plain text, a line for each example."""
