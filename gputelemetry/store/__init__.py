"""The Parquet store: `state` reads it, `history` sums it up, and the other modules change it in transactions."""
