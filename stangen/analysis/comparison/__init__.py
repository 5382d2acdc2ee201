"""Comparison of fits, by their estimates and by cross-validation."""
