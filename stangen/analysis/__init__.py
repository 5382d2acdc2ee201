"""Numerical results derived from a fit."""
