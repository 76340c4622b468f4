"""Small training programs."""
