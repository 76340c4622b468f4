"""Bytes on disk: finding files, gathering ranges from them, and the cache folder."""
