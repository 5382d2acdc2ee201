"""Checks of a fit: VPC, residuals, prior sensitivity, calibration and agreement."""
