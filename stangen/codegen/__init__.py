"""A plan to Stan code and the data that it reads."""
