"""The build cache. An entry is built once, under a lock, and rebuilt on a checksum mismatch."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

log = logging.getLogger(__name__)

_CHECKSUM_FILE = "seal"
_MAX_HASHED_BYTES = 50_000_000  # hashing a precompiled header would cost a second per compile


def get_cache_directory() -> Path:
    return Path(os.environ.get("STANGEN_CACHE") or user_cache_path("stangen")).absolute()


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def is_cache_entry_valid(entry: Path, artifacts: list[str]) -> bool:
    try:
        return (entry / _CHECKSUM_FILE).read_bytes() == _compute_checksum(entry, artifacts)
    except OSError:
        return False


def get_or_build_entry(entry: Path, artifacts: list[str], build: Callable[[Path], None]) -> Path:
    """Return the directory `entry`, calling `build` to write its `artifacts` unless it is valid."""
    if is_cache_entry_valid(entry, artifacts):
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f"{entry.name}.lock")):
        if not is_cache_entry_valid(entry, artifacts):
            if (entry / _CHECKSUM_FILE).exists():
                log.info("The cache entry %s is damaged; building it again.", entry)
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir()
            try:
                build(entry)
                (entry / _CHECKSUM_FILE).write_bytes(_compute_checksum(entry, artifacts))
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
    return entry


def _compute_checksum(entry: Path, artifacts: list[str]) -> bytes:
    checksum = hashlib.sha256()
    for path in (entry / name for name in artifacts):
        size = path.stat().st_size
        checksum.update(f"{size} {os.access(path, os.X_OK)}".encode())
        if size < _MAX_HASHED_BYTES:
            checksum.update(path.read_bytes())
    return checksum.hexdigest().encode()
