"""Tables: Parquet and CSV."""
