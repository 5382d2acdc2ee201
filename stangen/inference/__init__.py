"""Inits, warm-up, reparameterization, sampling, grid refinement and diagnostics."""
