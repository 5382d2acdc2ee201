"""The fit directory and its metadata, studies of several fits, and their executors."""
