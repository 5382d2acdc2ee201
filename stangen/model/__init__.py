"""The frozen model that a spec defines, and its symbolic analysis."""
