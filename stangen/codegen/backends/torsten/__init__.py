"""The backend that calls Torsten's event solvers."""
