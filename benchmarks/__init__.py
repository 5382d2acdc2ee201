"""Benchmarks against conventional Stan programs. Run `python -m benchmarks --help`."""

import os
from dataclasses import dataclass
from pathlib import Path

# As on the command line: BLAS threads would compete with the chains.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Options:
    """The command-line options that every part receives."""

    seeds: tuple[int, ...]
    runtime: str
    case_names: tuple[str, ...]
    times_outputs: bool
