"""Reading tables through DuckDB, and parsing their columns."""
