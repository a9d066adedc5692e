"""The Parquet store: its manifest and slices, ingest, look-up and SQL."""
