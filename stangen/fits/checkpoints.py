"""The checkpoint of an unfinished fit: a hidden directory of NUTS runs in the fit's directory."""

import hashlib
import json
import logging
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from stangen.codegen.program import generate_program
from stangen.errors import InputError
from stangen.fits.staging import CHECKPOINT_DIRECTORY
from stangen.fits.storage import serialize_inputs
from stangen.fits.variant import Variant
from stangen.resources import VERSION

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
# These change how far or how fast the chains run, and not where.
_FREE_SETTINGS = ("seed", "draws", "max_draws", "cores", "threads")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    directory: Path
    manifest: str
    variant: Variant  # with the seed of the saved runs
    overwrite: bool  # the finished fit may replace an earlier one

    @property
    def key(self) -> str:
        """A digest, so that concurrent fits into one directory or cluster cannot share runs."""
        return _compute_digest(self.manifest)

    def list_runs(self) -> list[str]:
        return [path.name for path in (self.directory / self.key).glob("*.npz")]

    def read_run(self, name: str) -> bytes | None:
        path = self.directory / self.key / name
        return path.read_bytes() if path.exists() else None

    def write_run(self, name: str, content: bytes) -> None:
        """A run that a kill truncates fails its checksum, and is sampled again."""
        if not (self.directory / self.key).exists():
            try:
                (self.directory / self.key).mkdir(parents=True)
            except OSError as error:
                cause = f"Cannot create {self.directory.parent}: {error.strerror}."
                raise InputError(cause) from error
            (self.directory / _MANIFEST).write_text(self.manifest, encoding="utf-8")
        (self.directory / self.key / name).write_bytes(content)

    def delete_files(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def open_checkpoint(
    variant: Variant, fit_directory: Path, *, resume: bool, overwrite: bool
) -> Checkpoint:
    """Continue a checkpoint of the same inputs, unless `overwrite` is given without `resume`."""
    directory, seed = fit_directory / CHECKPOINT_DIRECTORY, variant.settings.seed
    inputs, stored = _describe_inputs(variant), {}
    with suppress(OSError, ValueError):
        stored = json.loads((directory / _MANIFEST).read_bytes())
    expected = inputs | ({} if seed is None else {"seed": seed})
    changed = [key for key, value in expected.items() if stored.get(key) != value]
    if stored and changed and resume and not overwrite:
        raise InputError(
            f"The unfinished fit in {fit_directory} differs in {', '.join(changed)}, so it cannot "
            "be resumed. Repeat its command, or pass --overwrite to start again."
        )
    if not changed and (resume or not overwrite):
        log.info("Resuming the fit in %s.", fit_directory)
        seed = stored["seed"]
    else:
        shutil.rmtree(directory, ignore_errors=True)
    seed = secrets.randbelow(2**31) if seed is None else seed
    manifest = json.dumps(inputs | {"seed": seed}, indent=2)
    seeded = replace(variant, settings=replace(variant.settings, seed=seed))
    return Checkpoint(directory, manifest, seeded, overwrite)


def _describe_inputs(variant: Variant) -> dict[str, object]:
    texts = serialize_inputs(variant.spec, variant.records)
    texts["model.stan"] = generate_program(variant.model, variant.records).code
    settings = {k: v for k, v in asdict(variant.settings).items() if k not in _FREE_SETTINGS}
    digests = {name: _compute_digest(text) for name, text in texts.items()}
    return {"stangen": VERSION} | digests | settings


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
