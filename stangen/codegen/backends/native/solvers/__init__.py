"""The solvers of the native backend, one for each solver kind."""
