"""Image files in a folder for each class."""
