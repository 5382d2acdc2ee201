"""A model and its records to a plan, a timeline, solver grids and shards."""
