"""Creates a fit directory, or replaces the files of an earlier fit and no others."""

import glob
import hashlib
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from stangen.errors import InputError, StangenError
from stangen.fits.metadata import RunHeader, read_run_header
from stangen.fits.output_files import is_generated_file

log = logging.getLogger(__name__)

# run.json is last: a directory counts as a fit only once it has that file.
FIT_FILES = ("spec.yaml", "data.csv", "model.stan", "summary.csv", "posterior.nc", "run.json")
REPORT_FILES = ("report.html", "individuals.csv")
CHECKPOINT_DIRECTORY = ".checkpoint"


def compute_checksum(content: bytes) -> str:
    """SHA-256 with CRLF read as LF, because version control may convert line endings."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def is_modified(path: Path, header: RunHeader) -> bool:
    """Whether a fit's file differs from its checksum in `header`. Format 1 has no checksums."""
    expected = header.checksums.get(path.name) if header.format > 1 else None
    return expected is not None and expected != compute_checksum(path.read_bytes())


def is_input_file(path: Path, inputs: Sequence[object]) -> bool:
    """Whether `path` is one of the paths in `inputs`, under any name."""
    paths = [Path(source) for source in inputs if isinstance(source, str | Path)]
    return path.exists() and any(source.exists() and source.samefile(path) for source in paths)


def validate_destination(
    destination: Path, overwrite: bool, new_texts: Mapping[str, str], inputs: Sequence[object] = ()
) -> None:
    """Raise InputError if saving a fit in `destination` would lose an input or a user's edit.

    `new_texts` holds the new content by file name, where it is known before sampling.
    """
    if Path.cwd().is_relative_to(destination.resolve()):
        raise InputError(f"{destination} contains the working directory. Name a new directory.")
    if not destination.exists() or (destination.is_dir() and not _list_files(destination)):
        return
    if (header := read_run_header(destination)) is None:
        raise InputError(f"{destination} exists and is not a fit. Name a new directory.")
    if not overwrite:
        raise InputError(f"{destination} already holds a fit. Name another, or pass --overwrite.")
    for path in (destination / name for name in FIT_FILES):
        if path.is_dir():
            cause = "is a directory"
        elif not path.exists() or (
            path.name in new_texts and path.read_bytes() == new_texts[path.name].encode()
        ):
            continue
        elif is_input_file(path, inputs):
            cause = "is an input of this command"
        elif is_modified(path, header):
            cause = "was modified after stangen wrote it"
        else:
            continue
        raise InputError(
            f"{path} {cause}, so --overwrite does not replace it. "
            f"Move it out of {destination}, or name another output directory with -o."
        )


@contextmanager
def stage_directory(
    destination: Path, overwrite: bool, new_texts: Mapping[str, str]
) -> Iterator[Path]:
    """Yield a hidden directory for the fit's files, and move them to `destination` on success."""
    resolved = destination.resolve()
    for leftover in resolved.parent.glob(f".{glob.escape(resolved.name)}.{'[0-9a-f]' * 8}"):
        # A kill left it. One with run.json or an earlier fit's files may be the only copy.
        if not ((leftover / "run.json").exists() or (leftover / "earlier").exists()):
            shutil.rmtree(leftover, ignore_errors=True)
    staging = resolved.with_name(f".{resolved.name}.{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot create {destination}: {error.strerror}.") from error
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        validate_destination(destination, overwrite, new_texts)  # it may have changed meanwhile
        if resolved.exists():
            _replace_files(staging, resolved)
        else:
            staging.rename(resolved)
    except (OSError, InputError) as error:
        hint = f"The new fit is in {staging}."
        raise StangenError(f"Cannot write {destination}: {error}\n{hint}") from error


def _replace_files(staging: Path, destination: Path) -> None:
    """Move the staged files in and the earlier fit's out. Any exception restores both."""
    outdated = [name for name in REPORT_FILES if is_generated_file(destination / name)]
    outdated += [name for name in reversed(FIT_FILES) if (destination / name).exists()]
    (backup := staging / "earlier").mkdir()
    moves = [(destination / name, backup / name) for name in outdated]
    moves += [(staging / name, destination / name) for name in FIT_FILES]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.rename(source)
        raise
    shutil.rmtree(staging, ignore_errors=True)
    other_files = (path for path in _list_files(destination) if path.name not in FIT_FILES)
    if stale_names := ", ".join(path.name for path in other_files if is_generated_file(path)):
        log.warning("Kept in %s, but not from the new fit: %s.", destination, stale_names)


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.name != CHECKPOINT_DIRECTORY)
