"""Borrowing between fits: a posterior as a joint prior, and its effect on the next fit."""
