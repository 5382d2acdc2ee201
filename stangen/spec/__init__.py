"""YAML to a validated spec, with the location of every value."""
