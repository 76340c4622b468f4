"""TFRecord files: their framing, their index, and the Examples in them."""
