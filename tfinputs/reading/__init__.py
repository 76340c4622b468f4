"""The ways of reading. Each yields batches of stored features, with the keys below among them."""

SEEDS = "_seeds"  # int64, one for each row.
BUCKET_LENGTH = "_bucket_length"  # A scalar, only with buckets.
