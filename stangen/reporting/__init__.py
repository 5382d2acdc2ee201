"""Findings, plots and the HTML report."""
