"""Reads users' CSV, TSV, JSON Lines and Parquet files through DuckDB."""
