"""Writes the output files of a command, without replacing a file of the user's."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from stangen.commands.inputs import PathLike
from stangen.dataset.csv_format import format_csv
from stangen.dataset.table import BINARY_SUFFIXES
from stangen.errors import InputError
from stangen.fits.metadata import read_run_header
from stangen.fits.output_files import is_generated_file
from stangen.fits.staging import FIT_FILES, is_input_file


def write_text(path: PathLike, text: str, inputs: Sequence[object] = ()) -> None:
    write_bytes(path, text.encode(), inputs)


def write_table(path: PathLike, table: pd.DataFrame, inputs: Sequence[object] = ()) -> None:
    """Write `table` as NONMEM-style CSV."""
    if (suffix := Path(path).suffix.lower()) in BINARY_SUFFIXES:
        raise InputError(f"Tables are written as CSV. Name the file .csv, not {suffix}.")
    write_text(path, format_csv(table), inputs)


def write_bytes(path: PathLike, content: bytes, inputs: Sequence[object] = ()) -> None:
    validate_output_path(path, inputs)
    replace_file(Path(path), content)


def replace_file(path: Path, content: bytes) -> None:
    """Write atomically, whatever `path` holds: a failed write leaves the earlier file."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    final = path.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".{final.name}.{secrets.token_hex(4)}")
    try:
        partial.write_bytes(content)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def validate_output_path(path: PathLike, inputs: Sequence[object] = ()) -> None:
    """Raise InputError unless `path` is new, empty, or an earlier output and not in `inputs`."""
    output = Path(path)
    if output.is_dir():
        raise InputError(f"{output} is a directory. Name a file.")
    if not output.is_file() or not output.stat().st_size:
        return
    if is_input_file(output, inputs):
        raise InputError(f"{output} is an input of this command. Name another file to write.")
    resolved = output.resolve()
    if resolved.name in FIT_FILES and read_run_header(resolved.parent):
        raise InputError(f"{output} is part of a saved fit. Name another file to write.")
    if not is_generated_file(output):
        raise InputError(
            f"{output} exists and is not an output of stangen, so it is not replaced. "
            "Move or delete it, or name another output with -o."
        )
