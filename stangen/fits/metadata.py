"""The schema of a fit's run.json. Field names are the file's keys."""

import json
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from stangen.errors import InputError
from stangen.inference.restarts import Restart
from stangen.inference.settings import Settings
from stangen.runtime.interface import RuntimeName

FORMAT_VERSION = 2


class RunHeader(BaseModel, frozen=True, extra="allow", revalidate_instances="always"):
    """The keys that identify a fit directory of any format, including later ones."""

    format: PositiveInt
    versions: dict[str, str]
    checksums: dict[str, str] = {}  # by file name; from format 2


class Timings(BaseModel, frozen=True):
    compile: float
    sample: float
    total: float


class RunMetadata(RunHeader, frozen=True):
    """A key that an earlier format lacks needs a default, so that stored fits still open."""

    name: str
    runtime: RuntimeName = "cmdstan"
    seed: int
    chains: PositiveInt
    threads: PositiveInt
    draws: PositiveInt  # per chain
    prior_only: bool
    converged: bool
    divergences: NonNegativeInt
    discarded_divergences: NonNegativeInt | None = None  # None: not recorded
    restarts: list[Restart] = []
    gradients: NonNegativeInt
    seconds: Timings
    solver: str
    grid: int | None  # the refinement level; None: the program has no grid
    settings: Settings
    notes: list[str]
    warnings: list[str]


def read_run_header(directory: Path) -> RunHeader | None:
    """Return the header of `directory`/run.json, or None unless stangen wrote that file."""
    try:
        header = RunHeader.model_validate(json.loads((directory / "run.json").read_bytes()))
    except (OSError, ValueError):
        return None
    return header if "stangen" in header.versions else None


def read_run_metadata(directory: Path) -> RunMetadata:
    """Validate `directory`/run.json. An InputError names the first invalid key."""
    path = directory / "run.json"
    if (header := read_run_header(directory)) and header.format > FORMAT_VERSION:
        hint = f"this stangen reads 1 to {FORMAT_VERSION}. Upgrade it."
        raise InputError(f"{directory} has format {header.format}; {hint}")
    try:
        return RunMetadata.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) or "top level"
        raise InputError(f"{path} is damaged: {key}: {error.errors()[0]['msg']}.") from error
    except (ValueError, InputError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
