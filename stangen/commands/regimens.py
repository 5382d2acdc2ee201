"""The `regimens` command."""

from pathlib import Path

from stangen.analysis.draws import DEFAULT_INTERVAL, get_quantile_levels
from stangen.analysis.regimens.study import RegimenStudy
from stangen.commands.draw_files import validate_draws_path, write_draws
from stangen.commands.inputs import PathLike, select_runtime
from stangen.commands.outputs import validate_output_path, write_text
from stangen.commands.predict import MIN_DRAWS
from stangen.dataset.csv_format import format_csv
from stangen.errors import InputError
from stangen.fits.metadata import read_run_header
from stangen.fits.storage import Fit, open_fit
from stangen.reporting.regimens import RegimenResults
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource

_TABLE_NAMES = ("exposure", "attainment", "doses")


def regimens(
    fit: PathLike | Fit,
    file: SpecSource,
    output: PathLike | None = None,
    *,
    interval: float = DEFAULT_INTERVAL,
    draws: int = 500,
    keep_draws: bool = False,
    save_draws: PathLike | None = None,
    seed: int = 0,
    runtime: RuntimeChoice = "auto",
) -> RegimenResults:
    """Compare dosing regimens in a virtual population, and pick a dose for each group.

    Parameters
    ----------
    fit
        A fit directory or a `Fit`.
    file
        Path of a YAML regimens file, or a mapping with the same content.
    output
        Directory for exposure.csv, attainment.csv, doses.csv and report.html. Default: write
        nothing.
    interval
        Probability of the credible intervals.
    draws
        Number of posterior draws to use.
    keep_draws
        Keep every subject's metrics at every draw, as the result's `draws`.
    save_draws
        A .nc or .parquet file to write those draws to.
    seed
        Random seed.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    RegimenResults
        The DataFrames `exposure`, `attainment` and `doses`.

    Examples
    --------
    >>> import stangen
    >>> flat = {"amount": "D", "interval": 24, "doses": 7, "candidates": {"D": [50, 5000]}}
    >>> design = {"regimens": {"flat": flat}, "targets": ["Cavg > 10"]}
    >>> stangen.regimens("fits/oral_one", design, draws=20).doses["candidate"].tolist()
    ['D=5000']
    """
    get_quantile_levels(interval)
    if draws < MIN_DRAWS:
        raise InputError(f"--draws must be {MIN_DRAWS} or more.")
    saved = select_runtime(open_fit(fit), runtime)
    study = RegimenStudy(saved, file, draws, seed)
    inputs = [file, *study.input_paths, *saved.files]
    if output is not None:
        if Path(output).is_file() or read_run_header(Path(output)):
            raise InputError(f"{output} is a file or holds a fit. Name another directory.")
        for name in ("report.html", *(f"{name}.csv" for name in _TABLE_NAMES)):
            validate_output_path(Path(output, name), inputs)
    if save_draws is not None:
        validate_draws_path(save_draws, inputs)
    summaries = study.run_scenarios(keep_subjects=keep_draws or save_draws is not None)
    results = RegimenResults(study, summaries, interval)
    if output is not None:
        from stangen.reporting.regimens_page import render_regimens_page  # imports Matplotlib

        for name in _TABLE_NAMES:
            write_text(Path(output, f"{name}.csv"), format_csv(getattr(results, name), ""))
        write_text(Path(output, "report.html"), render_regimens_page(results))
    if save_draws is not None:
        write_draws(save_draws, results.draws, inputs)
    return results
