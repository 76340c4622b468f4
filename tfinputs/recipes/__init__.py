"""Complete replacements for well-known loaders, built from the public parts."""
