"""What `tfinputs check` looks for: in the data, and in how a job would read it."""
