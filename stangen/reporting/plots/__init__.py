"""The figures of the report, of `compare` and of `calibrate`."""
