"""The `report` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stangen.analysis import columns
from stangen.analysis.checks.binning import Bins, validate_bins
from stangen.analysis.checks.fit_diagnostics import FitDiagnostics
from stangen.analysis.classes import compute_class_memberships
from stangen.analysis.draws import DEFAULT_INTERVAL
from stangen.analysis.individuals import build_parameter_table
from stangen.commands.check import describe_model
from stangen.commands.inputs import DataSource, PathLike, load_records, select_runtime
from stangen.commands.outputs import validate_output_path, write_bytes, write_table, write_text
from stangen.fits.storage import Fit, open_fit
from stangen.reporting.page import render_page
from stangen.reporting.tables import ReportTable, build_report_tables
from stangen.runtime.interface import RuntimeChoice


def report(
    fit: PathLike | Fit,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    strata: Sequence[str] = (),
    bins: Bins = None,
    all_profiles: bool = False,
    tables: PathLike | None = None,
    interval: float = DEFAULT_INTERVAL,
    seed: int = 0,
    runtime: RuntimeChoice = "auto",
) -> Path:
    """Write a fit's estimates and diagnostics as a self-contained HTML page.

    Parameters
    ----------
    fit
        A fit directory or a `Fit`.
    output
        HTML file to write. Default: report.html in the fit directory, with individuals.csv.
    data
        A data file or a DataFrame of new subjects, whose predictions are added.
    strata
        Columns to stratify the VPC and the demographics by.
    bins
        Number of VPC bins, or their edges. Default: automatic.
    all_profiles
        Plot every subject's profile, and not 9 of them.
    tables
        Directory to write the estimates, demographics and disposition into, as Word, LaTeX and CSV.
    interval
        Probability of the credible intervals.
    seed
        Random seed of the simulations.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    Path
        The HTML file.

    Examples
    --------
    >>> import stangen
    >>> stangen.report("fits/oral_one").as_posix()
    'fits/oral_one/report.html'
    """
    validate_bins(bins)
    diagnostics = FitDiagnostics(select_runtime(open_fit(fit), runtime), seed, interval)
    saved, model, records = diagnostics.fit, diagnostics.model, diagnostics.records
    path = saved.path / "report.html" if output is None else Path(output)
    validate_output_path(path, [data, *saved.files])
    if output is None and model.blocks:
        validate_output_path(saved.path / "individuals.csv", [data])
    strata = [strata] if isinstance(strata, str) else strata
    for name in strata:  # validate the names before simulating
        columns.split_strata(model, records, name)
    report_tables = build_report_tables(diagnostics, strata)
    table_files = {} if tables is None else _render_table_files(Path(tables), report_tables)
    for table_path in table_files:
        validate_output_path(table_path, [data])
    new_records = None if data is None else load_records(model, data, need_dv=False, fitted=records)
    has_individuals = model.blocks and not saved.metadata.prior_only
    parameters = (
        build_parameter_table(diagnostics.draws, records, interval) if has_individuals else None
    )
    # Reports are shared, so they omit the local path of the data.
    model_text = describe_model(model, replace(records, source="data.csv"))
    write_text(
        path,
        render_page(
            diagnostics,
            model_text,
            parameters,
            strata,
            new_records,
            bins,
            report_tables,
            all_profiles,
        ),
    )
    for table_path, content in table_files.items():
        write_bytes(table_path, content)
    if output is None and parameters is not None:
        parameters = parameters.join(compute_class_memberships(saved), on="ID")
        write_table(saved.path / "individuals.csv", parameters, inputs=[data])
    return path


def _render_table_files(directory: Path, tables: dict[str, ReportTable]) -> dict[Path, bytes]:
    from stangen.reporting.documents import render_table_files  # python-docx is slow to import

    return {directory / name: content for name, content in render_table_files(tables).items()}
