"""Dosing regimens in a virtual population: exposure, target attainment and dose selection."""
