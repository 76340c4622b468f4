"""Dense batches: rows of varying shape, padded with zeros, and their sizes in `_length_x`.

Sources and ops both build on this package, which imports neither.
"""
