"""Predictions, exposure metrics and target attainment."""
