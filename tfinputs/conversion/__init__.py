"""Writing any source as TFRecord shards with TFDS metadata."""
