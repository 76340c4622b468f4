"""The `tfinputs` command: one module for each of its commands."""
