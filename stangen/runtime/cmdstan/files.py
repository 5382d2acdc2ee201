"""The JSON and CSV files that a CmdStan binary reads and writes."""

import io
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
from filelock import FileLock
from stanio.json import dump_stan_json

from stangen.arrays import Floats
from stangen.runtime.draws import Draws, StanData

_BATCH_VALUES = 1_000_000
_LOCK = "in-use.lock"
_MIN_ABANDONED_SECONDS = 10  # a new lock file exists briefly before it is locked


@dataclass(frozen=True)
class DrawTable:
    columns: list[str]
    values: Floats  # [rows, columns]

    def to_variables(self) -> dict[str, Floats]:
        """Stan lists a variable's elements with the first index running fastest."""
        variables, start = {}, 0
        for name, group in groupby(self.columns, key=lambda column: column.partition(".")[0]):
            elements = list(group)
            shape = [int(index) for index in elements[-1].split(".")[1:]]
            flat = self.values[:, start : start + len(elements)]
            variables[name] = flat.reshape(len(flat), *shape, order="F")
            start += len(elements)
        return variables


@contextmanager
def create_temporary_directory(unsupported_pattern: str = ",") -> Iterator[Path]:
    """Use /tmp if TMPDIR matches `unsupported_pattern`.

    CmdStan splits a path at its commas, and cmdstanpy passes only absolute paths.
    """
    parent = "/tmp" if re.search(unsupported_pattern, str(Path(gettempdir()).resolve())) else None
    _delete_abandoned_directories(Path(parent or gettempdir()))
    with TemporaryDirectory(prefix="stangen-", dir=parent) as name, FileLock(Path(name, _LOCK)):
        yield Path(name).resolve()


def _delete_abandoned_directories(parent: Path) -> None:
    """A killed process leaves its directory, but releases its lock."""
    for lock in parent.glob(f"stangen-*/{_LOCK}"):
        with suppress(OSError):  # Timeout, if the directory is in use
            if time.time() - lock.stat().st_mtime > _MIN_ABANDONED_SECONDS:
                with FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent, ignore_errors=True)


def write_json(path: Path, values: StanData) -> None:
    path.write_text(dump_stan_json(values), encoding="utf-8")


def flatten_draws(draws: Draws, names: Sequence[str]) -> DrawTable:
    """Return the variables in `names` in the column layout of a Stan CSV file."""
    arrays = {name: np.asarray(draws[name], dtype=float) for name in names if name in draws}
    columns = [
        ".".join([name, *(str(position + 1) for position in reversed(index))])
        for name, array in arrays.items()
        for index in np.ndindex(*array.shape[:0:-1])
    ]
    flat = np.hstack([array.reshape(len(array), -1, order="F") for array in arrays.values()])
    return DrawTable(columns, flat)


def write_draws(path: Path, draws: Draws, names: Sequence[str]) -> None:
    table = flatten_draws(draws, names)
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(table.columns) + "\n")
        for batch in np.array_split(table.values, 1 + table.values.size // _BATCH_VALUES):
            file.writelines(f"{line}\n" for line in _format_rows(batch))


def _format_rows(rows: Floats) -> list[str]:
    """Arrow writes the shortest text that reads back exactly, four times as fast as repr."""
    cells = pa.array(rows.ravel()).cast(pa.string())
    by_row = pa.ListArray.from_arrays(np.arange(len(rows) + 1) * rows.shape[1], cells)
    return list(pyarrow.compute.binary_join(by_row, ",").to_pylist())


def read_stan_csv(path: Path) -> DrawTable:
    """Read the complete rows. A file truncated by a full disk has fewer rows than requested.

    cmdstanpy reads only the output of its own runs, and parses it more slowly.
    """
    with path.open("rb") as file:
        lines = (line for line in file if line.endswith(b"\n") and line[:1] not in b"#\n")
        columns = next(lines, b"").decode().strip().split(",")
        batches = batched(lines, 1 + _BATCH_VALUES // len(columns))
        values = np.concatenate([np.empty(0), *map(_parse_numbers, batches)])
    return DrawTable(columns, values.reshape(-1, len(columns)))


def _parse_numbers(lines: Sequence[bytes]) -> Floats:
    """Arrow parses exactly, and faster than numpy; one long column is its best case."""
    parsed = pyarrow.csv.read_csv(
        io.BytesIO(b"".join(lines).replace(b",", b"\n")),
        pyarrow.csv.ReadOptions(column_names=["value"], use_threads=False),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types={"value": pa.float64()}, null_values=[]
        ),
    )
    return np.array(parsed["value"])
