"""The package version and its resource directories."""

from pathlib import Path
from typing import Literal

VERSION = "0.1.0"


def get_resource_directory(name: Literal["templates", "examples"]) -> Path:
    """Return the directory, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
