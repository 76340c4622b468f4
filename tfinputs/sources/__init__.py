"""Where examples come from. The public names are in `tfinputs`."""
