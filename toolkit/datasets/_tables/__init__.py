"""Tables: Parquet, Arrow, JSONL and CSV."""
