"""Complete replacements for well-known loaders, built from public names and `toolkit`."""
