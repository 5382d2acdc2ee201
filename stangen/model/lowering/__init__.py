"""The passes that lower a validated spec to the frozen model."""
