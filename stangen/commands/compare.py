"""The `compare` command."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import pandas as pd

from stangen.analysis.comparison.tables import compare_fits, read_estimates
from stangen.analysis.draws import DEFAULT_INTERVAL, get_quantile_levels
from stangen.commands.inputs import PathLike, select_runtime
from stangen.commands.outputs import validate_output_path, write_bytes, write_table, write_text
from stangen.errors import InputError
from stangen.fits.storage import Fit, open_fit
from stangen.reporting.comparison import Comparison
from stangen.runtime.interface import RuntimeChoice

type Source = PathLike | Fit | pd.DataFrame


def compare(
    sources: Sequence[Source] | Mapping[str, Source] | PathLike,
    output: PathLike | None = None,
    *,
    loo: bool = True,
    plots: PathLike | None = None,
    interval: float = DEFAULT_INTERVAL,
    seed: int = 0,
    runtime: RuntimeChoice = "auto",
) -> Comparison:
    """Tabulate the estimates, sampler efficiency and LOO of several fits.

    Parameters
    ----------
    sources
        Each is a fit, a directory of fits, or a table of external estimates. The keys of a mapping
        label the columns.
    output
        File to write the table to, .csv or .md. Default: write nothing.
    loo
        Compute leave-one-out cross-validation.
    plots
        Directory to write forest.png and trace.png into.
    interval
        Probability of the credible intervals.
    seed
        Random seed of LOO by subject.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    Comparison
        The DataFrames `estimates` and `sampling`, and those in `loo`. It prints as one table.

    Examples
    --------
    >>> import stangen
    >>> result = stangen.compare({"base": "fits/oral_one"}, loo=False)
    >>> list(result.estimates["base"].columns)
    ['mean', 'q5', 'q95']
    """
    get_quantile_levels(interval)
    if output is not None and Path(output).suffix.lower() not in (".csv", ".md"):
        raise InputError(f"{output} must end in .csv or .md.")
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    labelled = dict(sources) if isinstance(sources, Mapping) else _label_sources(sources)
    columns = {
        label: read_estimates(source, interval) if _is_table(source) else open_fit(source)  # type: ignore[arg-type]
        for label, source in labelled.items()
    }
    fits = {
        label: select_runtime(column, runtime)
        for label, column in columns.items()
        if isinstance(column, Fit)
    }
    if not fits:
        raise InputError("Name at least one fit directory.")
    if output is not None:
        fit_files = [path for fit in fits.values() for path in fit.files]
        validate_output_path(output, [*labelled.values(), *fit_files])
    if plots is not None:
        for name in ("forest.png", "trace.png"):
            validate_output_path(Path(plots, name))
    result = Comparison(
        **vars(compare_fits({**columns, **fits}, with_loo=loo, seed=seed, interval=interval))
    )
    if output is not None and Path(output).suffix.lower() == ".md":
        write_text(output, result.to_markdown())
    elif output is not None:
        write_table(output, result.to_frame())
    if plots is not None:
        from stangen.reporting.plots import comparison, style

        write_bytes(Path(plots, "forest.png"), style.render_png(comparison.forest(result)))
        write_bytes(Path(plots, "trace.png"), style.render_png(comparison.traces_across(fits)))
    return result


def _is_table(source: Source) -> bool:
    if isinstance(source, pd.DataFrame | Fit):
        return isinstance(source, pd.DataFrame)
    return Path(source).is_file() or Path(source).suffix.lower() == ".csv"


def _label_sources(sources: Sequence[Source]) -> dict[str, Source]:
    """Label by directory name without the common prefix, or by path if that is ambiguous."""
    entries: list[tuple[Path, Source]] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, pd.DataFrame | Fit):
            path = source.path if isinstance(source, Fit) else Path(f"table {number}")
            entries.append((path, source))
            continue
        is_fit = Path(source, "run.json").exists()
        run_files = [] if is_fit else sorted(Path(source).glob("[!.]*/run.json"))
        entries += [(run.parent, run.parent) for run in run_files] or [(Path(source), source)]
    names = [path.resolve().name for path, source in entries if not _is_table(source)]
    words = zip(*(name.split("_")[:-1] for name in names), strict=False)
    common = takewhile(lambda column: len(column) > 1 and len(set(column)) == 1, words)
    prefix_length = sum(len(column[0]) + 1 for column in common)
    labels = [
        path.stem if _is_table(source) else path.resolve().name[prefix_length:]
        for path, source in entries
    ]
    if len(set(labels)) < len(labels) or "" in labels:
        labels = [str(path) for path, _ in entries]
    return {label: source for label, (_, source) in zip(labels, entries, strict=True)}
