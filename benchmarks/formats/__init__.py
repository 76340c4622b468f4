"""Each format against its peers."""
