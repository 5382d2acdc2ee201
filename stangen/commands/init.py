"""The model library: starter specs, each with simulated data."""

import difflib
import os
import re
from pathlib import Path

from stangen.commands.inputs import PathLike
from stangen.commands.outputs import write_text
from stangen.errors import InputError
from stangen.resources import get_resource_directory
from stangen.spec.load import load_spec


def library() -> dict[str, str]:
    """List the models that `stangen.init` can copy.

    Returns
    -------
    dict
        The first sentence of each model's description, by model name.

    Examples
    --------
    >>> import stangen
    >>> stangen.library()["iv_one"]
    'One compartment after an intravenous bolus.'
    """
    return {
        name: re.split(r"(?<=\.) (?=[A-Z])", load_spec(path).content.description)[0]
        for name, path in _find_library_specs().items()
    }


def init(name: str, output: PathLike = ".") -> list[Path]:
    """Copy a library model's spec and simulated data. Overwrites nothing.

    Parameters
    ----------
    name
        A key of `stangen.library()`.
    output
        Directory to copy the files into.

    Returns
    -------
    list of Path
        The new files, the spec first.

    Examples
    --------
    >>> import stangen
    >>> [path.as_posix() for path in stangen.init("iv_one", "study")]
    ['study/iv_one.yaml', 'study/data/iv_one.csv']
    """
    specs = _find_library_specs()
    if name not in specs:
        matches = difflib.get_close_matches(name.lower(), specs, n=1)
        hint = f"Did you mean `{matches[0]}`? " if matches else ""
        raise InputError(f"The library has no model `{name}`. {hint}`stangen init` lists them.")
    root = get_resource_directory("examples")
    sources = [specs[name], *sorted(root.glob(f"data/{name}*.*"))]
    copies = [Path(output, source.relative_to(root)) for source in sources]
    if existing := [str(copy) for copy in copies if os.path.lexists(copy)]:
        raise InputError(
            f"Nothing was written, because that would overwrite {' and '.join(existing)}. "
            "Name another directory with -o."
        )
    for source, copy in reversed(list(zip(sources, copies, strict=True))):
        write_text(copy, source.read_text(encoding="utf-8"))
    return copies


def _find_library_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_resource_directory("examples").glob("*.yaml"))}
