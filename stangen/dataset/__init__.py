"""A data file or DataFrame to validated records."""
