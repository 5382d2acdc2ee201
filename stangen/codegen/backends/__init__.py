"""The backends, each of which solves the compartments for one value of `target`."""
