"""The `calibrate` command."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stangen.analysis.checks.calibration import run_calibration
from stangen.commands.inputs import (
    DataSource,
    PathLike,
    build_settings,
    load_model,
    load_records,
    select_runtime,
)
from stangen.commands.outputs import validate_output_path, write_bytes, write_table
from stangen.dataset.computed import require_independent_observations
from stangen.dataset.reader import read_records
from stangen.errors import InputError
from stangen.inference.settings import Settings
from stangen.reporting.calibration import Calibration
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource

MIN_SIMULATIONS = 10
_FIT_LOGGERS = ("stangen.runtime.progress", "stangen.inference.sampling")


def calibrate(
    spec: SpecSource,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
    simulations: int = 100,
    simulate_from: SpecSource | None = None,
    scheduler: str | None = None,
    chains: int = Settings.chains,
    seed: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    max_draws: int = Settings.max_draws,
    adapt_delta: float | None = None,
    max_treedepth: int = Settings.max_treedepth,
    prior_only: bool = False,
    cores: int | None = None,
    threads: int | None = None,
    runtime: RuntimeChoice = "auto",
) -> Calibration:
    """Run simulation-based calibration: fit data simulated from the prior, and test the ranks.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    output
        Directory to write ranks.csv and ecdf.png into. Default: write nothing.
    data, variant, overrides, target
        As in `stangen.check`.
    simulations
        Number of simulated data sets, at least 10. Each has the design of the data.
    simulate_from
        Another spec to simulate from, to test a misspecified model.
    scheduler
        Address of a Dask scheduler, to fit on its workers.
    chains, seed, warmup, draws, max_draws, adapt_delta, max_treedepth, prior_only, cores, threads
        As in `stangen.fit`.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    Calibration
        `ranks` of the true values, a `table` of uniformity tests, and `passed`.

    Examples
    --------
    >>> import stangen
    >>> import pandas as pd
    >>> design = pd.read_csv("data/oral_one.csv", na_values=".").query("ID <= 2")
    >>> result = stangen.calibrate(
    ...     "oral_one.yaml", data=design, simulations=10, chains=1, warmup=20, draws=20, seed=1
    ... )
    >>> len(result.ranks)
    10
    """
    settings = build_settings(locals())
    if simulations < MIN_SIMULATIONS:
        raise InputError(f"--simulations must be {MIN_SIMULATIONS} or more.")
    model = select_runtime(load_model(spec, variant, overrides, target, data), runtime)
    records = load_records(model, data, need_dv=False)
    truth = model, records
    if simulate_from is not None:
        source = model.data.file if data is None else data
        true_model = select_runtime(load_model(simulate_from, (), (), target, source), runtime)
        truth = true_model, read_records(true_model, source, need_dv=False)
    for candidate in (model, truth[0]):
        require_independent_observations(candidate)
    if output is not None:
        for name in ("ranks.csv", "ecdf.png"):
            validate_output_path(Path(output, name), [spec, model.data.file, data])
        Path(output).mkdir(parents=True, exist_ok=True)
    with _suppress_fit_logs():
        outcome = run_calibration(model, records, truth, simulations, settings, scheduler)
    result = Calibration(**vars(outcome))
    if output is not None:
        from stangen.reporting.plots import sampler, style

        write_table(Path(output, "ranks.csv"), result.ranks)
        write_bytes(Path(output, "ecdf.png"), style.render_png(sampler.rank_ecdf(result)))
    return result


@contextmanager
def _suppress_fit_logs() -> Iterator[None]:
    """Silence the progress of each fit, so that the count of finished fits stays visible."""
    loggers = [logging.getLogger(name) for name in _FIT_LOGGERS]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
