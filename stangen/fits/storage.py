"""Writes and reads a fit directory, which depends on no external file."""

import io
import os
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from stangen.arrays import Floats
from stangen.dataset.csv_format import format_csv
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.reader import read_records
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.fits.metadata import RunMetadata, read_run_metadata
from stangen.fits.migration import load_migrated_spec
from stangen.fits.staging import CHECKPOINT_DIRECTORY, FIT_FILES, compute_checksum, is_modified
from stangen.model.lowering.passes import lower_spec
from stangen.model.model import Model
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import Spec

if TYPE_CHECKING:
    import xarray as xr

    from stangen.inference.sampling import SamplingResult


@dataclass(frozen=True)
class Fit:
    """A saved fit, as returned by `stangen.fit` and `stangen.open_fit`.

    Each file is read on first use. Printing a fit gives its estimates and convergence status, and
    a notebook shows them with the verdict of the report.

    Parameters
    ----------
    path
        The fit directory.
    metadata
        The validated content of its run.json.
    runtime_choice
        The runtime for predictions from this fit. `run["runtime"]` is the one that sampled it.

    Attributes
    ----------
    converged
        Whether R-hat, ESS and the fraction of divergences are within their limits.
    summary
        The mean, SD, quantiles, R-hat, ESS, Monte Carlo standard errors (MCSE) and Pareto k of
        each population quantity, indexed by name.
    posterior
        The draws, in ArviZ's groups `posterior` and `sample_stats`.
    run
        The content of run.json, by key.

    Examples
    --------
    >>> import stangen
    >>> fit = stangen.open_fit("fits/oral_one")
    >>> fit.converged, fit.run["chains"]
    (False, 2)
    >>> list(fit.summary.columns[:8])
    ['mean', 'sd', 'q5', 'q50', 'q95', 'rhat', 'ess_bulk', 'ess_tail']
    """

    path: Path
    metadata: RunMetadata
    runtime_choice: RuntimeChoice = "auto"

    @cached_property
    def run(self) -> Mapping[str, Any]:
        """The content of run.json, by key."""
        return self.metadata.model_dump(exclude_unset=True)

    @cached_property
    def spec(self) -> Spec:
        self._validate_checksum("spec.yaml")
        return load_migrated_spec(self.path / "spec.yaml")

    @cached_property
    def model(self) -> Model:
        return replace(lower_spec(self.spec), runtime_choice=self.runtime_choice)

    @cached_property
    def records(self) -> Records:
        self._validate_checksum("data.csv")
        return read_records(self.model, stored=True)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Indexed by name."""
        with self._translate_read_errors("summary.csv") as path:
            return pd.read_csv(path, index_col="name", keep_default_na=False, na_values=[""])

    @cached_property
    def posterior(self) -> "xr.DataTree":
        import xarray as xr

        with (
            self._translate_read_errors("posterior.nc") as path,
            xr.open_datatree(path, engine="h5netcdf") as tree,
        ):
            return tree.load()

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in FIT_FILES]

    @property
    def code(self) -> str:
        return (self.path / "model.stan").read_text(encoding="utf-8")

    @property
    def converged(self) -> bool:
        return self.metadata.converged

    def get_population_draws(self) -> dict[str, Floats]:
        """Return the draws of every quantity in the summary, with the chains concatenated."""
        return {name: self._pool_chains(_get_netcdf_name(name)) for name in self.summary.index}

    def get_effect_draws(self) -> dict[str, Floats]:
        """Return the draws of each random effect, [draws, levels]."""
        names = [effect.name for block in self.model.blocks for effect in block.effects]
        return {name: self._pool_chains(f"eta_{name}") for name in names}

    def predict(self, output: "str | os.PathLike[str] | None" = None, **options: Any) -> Any:
        """Return `stangen.predict(self, output, **options)`."""
        return _load_function("commands.predict", "predict")(self, output, **options)

    def report(self, output: "str | os.PathLike[str] | None" = None, **options: Any) -> Path:
        """Return `stangen.report(self, output, **options)`."""
        return Path(_load_function("commands.report", "report")(self, output, **options))

    def to_arviz(self, draws: int | None = None, seed: int = 0) -> "xr.DataTree":
        """Return `posterior` with DV in log_likelihood, posterior_predictive and observed_data.

        `draws` thins each chain. By default all are kept, up to about 200 MB for each group.
        """
        build_tree = _load_function("analysis.arviz_groups", "build_inference_data")
        return cast("xr.DataTree", build_tree(self, draws, seed))

    @cached_property
    def _html(self) -> str:
        return str(_load_function("reporting.notebook", "render_fit_html")(self))

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        """Format the estimates with their units, the warnings and the convergence status."""
        is_covariance = self.summary.index.str.match("(var|cov)_")
        spec_names = [*(parameter.name for parameter in self.model.parameters), *self.model.derived]
        table = self.summary[~is_covariance | self.summary.index.isin(spec_names)].rename_axis(None)
        units = {parameter.name: parameter.unit for parameter in self.model.parameters}
        if any(units.values()):
            table.insert(0, "unit", [units.get(name, "") for name in table.index])
        formats = dict.fromkeys(["ess_bulk", "ess_tail"], "{:.0f}".format)
        formats["rhat"] = "{:.3f}".format
        formats |= dict.fromkeys(["mcse_mean", "mcse_sd"], "{:.2g}".format)
        table = table.drop(columns=["mcse_q5", "mcse_q95", "pareto_k"], errors="ignore")
        text = table.to_string(float_format="{:.4g}".format, formatters=formats, na_rep="-")
        metadata = self.metadata
        status = "Converged" if self.converged else "NOT CONVERGED"
        footer = (
            f"{status}: {metadata.chains} chains of {metadata.draws:,} draws"
            f"{' from the prior' * metadata.prior_only}, {metadata.divergences:,} divergences, "
            f"{metadata.seconds.sample:.1f} s of sampling. Saved in {self.path}."
        )
        warnings = [textwrap.fill(warning, 100) for warning in metadata.warnings]
        return "\n\n".join([text, *warnings, footer])

    def _validate_checksum(self, name: str) -> None:
        if is_modified(self.path / name, self.metadata):
            raise InputError(
                f"{self.path / name} was modified after the fit, so the posterior may not belong "
                "to it. Restore the file, or fit again into another directory. If the edit "
                "changes neither model nor data, delete its entry under `checksums` in run.json."
            )

    def _pool_chains(self, variable: str) -> Floats:
        values: Floats = self.posterior["posterior"][variable].to_numpy()
        return values.reshape(-1, *values.shape[2:])

    @contextmanager
    def _translate_read_errors(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path / name} is damaged: {error}") from error


def _load_function(module: str, name: str) -> Any:
    """Bind a shortcut of `Fit` when it is called, as storage depends on no layer above it."""
    return getattr(import_module(f"stangen.{module}"), name)


def open_fit(path: str | os.PathLike[str] | Fit) -> Fit:
    """Open a fit directory that this or an earlier release saved.

    Parameters
    ----------
    path
        The fit directory. A `Fit` is returned unchanged.

    Returns
    -------
    Fit
        The fit, with run.json validated. The other files are read on first use.

    Raises
    ------
    StangenError
        If a file is missing, run.json is invalid, or the format is newer than this release.

    Examples
    --------
    >>> import stangen
    >>> stangen.open_fit("fits/oral_one").run["seed"]
    1
    """
    if isinstance(path, Fit):
        return path
    directory = Path(path)
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}. `stangen fit SPEC -o DIR` makes one.")
    if (directory / CHECKPOINT_DIRECTORY).exists() and not (directory / "run.json").exists():
        raise InputError(f"The fit in {directory} is unfinished. Repeat its command with --resume.")
    if missing := [name for name in FIT_FILES if not (directory / name).is_file()]:
        raise InputError(f"{directory} is not a complete fit: it has no {', '.join(missing)}.")
    return Fit(directory, read_run_metadata(directory))


def serialize_fit(spec: Spec, result: "SamplingResult", metadata: RunMetadata) -> dict[str, bytes]:
    """The content of each file of a fit directory, by name."""
    texts = serialize_inputs(spec, result.posterior.records) | {
        "model.stan": result.posterior.program.code,
        "summary.csv": format_csv(result.summary.reset_index(), missing_value=""),
    }
    # Serialized in memory, because HDF5 crashes on a full disk instead of raising an error.
    files = {name: text.encode() for name, text in texts.items()}
    files["posterior.nc"] = _serialize_posterior(result)
    checksums = {name: compute_checksum(content) for name, content in files.items()}
    text = metadata.model_copy(update={"checksums": checksums}).model_dump_json(indent=2)
    return files | {"run.json": f"{text}\n".encode()}


def serialize_inputs(spec: Spec, records: Records) -> dict[str, str]:
    """The text of a fit's spec.yaml and data.csv, by file name."""
    arms = format_csv(records.arms.table) if records.arms else None
    return {"spec.yaml": spec.to_yaml("data.csv", arms), "data.csv": format_csv(records.table)}


def _get_netcdf_name(name: str) -> str:
    return f"{name}_" if name in ("chain", "draw", "subject") else name


def _serialize_posterior(result: "SamplingResult") -> bytes:
    """Write ArviZ's layout without xarray, whose import takes a tenth of a small fit's time."""
    import h5netcdf

    draws, model, records = result.draws, result.posterior.model, result.posterior.records
    axes: tuple[str, ...] = ("chain", "draw")
    coords: dict[str, Any] = dict(zip(axes, map(np.arange, draws.stats["lp"].shape), strict=True))
    variables = {_get_netcdf_name(name): (axes, array) for name, array in draws.population.items()}
    levels = {}
    for block in model.blocks:
        level = f"subject_{block.per}".replace("/", "_") if block.per else "subject"
        level = level.replace("subject", "group", 1) if block.is_group else level
        levels[level] = np.array(build_effect_levels(records, block.per).labels, dtype=object)
        for effect in block.effects:
            variables[f"eta_{effect.name}"] = ((*axes, level), draws.effects[effect.name])
    stats: dict[str, Any] = {name: (axes, values) for name, values in draws.stats.items()}
    stats["diverging"] = (axes, draws.stats["diverging"].astype(np.int8))
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        _write_group(file.create_group("posterior"), variables, coords | levels)
        _write_group(file.create_group("sample_stats"), stats, coords)
        file["sample_stats/diverging"].attrs["dtype"] = "bool"  # xarray's encoding of booleans
    return buffer.getvalue()


def _write_group(group: Any, variables: Mapping[str, Any], coords: Mapping[str, Any]) -> None:
    import h5py

    group.dimensions = {name: len(values) for name, values in coords.items()}
    for name, (axes, values) in variables.items():
        group.create_variable(name, axes, data=values)
    for name, values in coords.items():
        dtype = h5py.string_dtype() if values.dtype == object else values.dtype
        group.create_variable(name, (name,), dtype, data=values)
