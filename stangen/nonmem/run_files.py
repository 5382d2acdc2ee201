"""The files that a NONMEM run leaves beside its control stream: estimates, listing and tables."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np

from stangen.arrays import Floats
from stangen.errors import InputError
from stangen.nonmem.control import ControlStream
from stangen.nonmem.estimates import Estimates

_FINAL_ESTIMATES_ROW, _STANDARD_ERRORS_ROW = "-1000000000", "-1000000001"  # rows of an .ext file
_MISSING_STANDARD_ERROR = 1e10  # what NONMEM writes for a standard error that it has not computed
_LISTING_COUNTS = {"subjects": "INDIVIDUALS", "observations": "OBS RECS"}
_SUBSET_OPTIONS = re.compile(r"\b(FIRST\w*|LAST(REC\w*)?ONLY|EXCLUDE_BY|BY)\b")


@dataclass(frozen=True)
class PredictionTable:
    path: Path
    values: Floats  # PRED on every record
    resolution: Floats  # the unit of each value's last printed digit


def read_final_estimates(control: ControlStream, estimates: Estimates) -> Path | None:
    """Update `estimates` from the last estimation step's raw output file, and return its path."""
    name = control.estimation_options.get("FILE")
    path = control.run_directory / (name or f"{control.path.stem}.ext")
    if not path.is_file() or control.refusals:
        return None
    tables = path.read_text(encoding="latin-1").split("TABLE NO.")[1:]
    if control.problem_count > 1:
        tables = [table for table in tables if f" Problem={control.problem} " in table]
    lines = [re.findall(r"\w+\(\d+,\d+\)|[^\s,]+", x) for x in "".join(tables[-1:]).splitlines()]
    try:
        header = [re.sub(r"THETA(\d+)", r"THETA(\1)", label) for label in lines[1]]
        rows = {
            row[0]: dict(zip(header, map(float, row), strict=True))
            for row in lines[2:]
            if row and row[0] in (_FINAL_ESTIMATES_ROW, _STANDARD_ERRORS_ROW)
        }
        final, errors = rows[_FINAL_ESTIMATES_ROW], rows.get(_STANDARD_ERRORS_ROW, {})
    except (ValueError, LookupError):  # the run estimated nothing, or did not finish
        return None
    by_label = {f"THETA({number})": theta for number, theta in enumerate(estimates.thetas, 1)}
    for kind, blocks in (("OMEGA", estimates.omegas), ("SIGMA", estimates.sigmas)):
        for block in blocks:
            first = block.copies[0]
            by_label |= {f"{kind}({first[i]},{first[j]})": x for (i, j), x in block.entries.items()}
    has_more_thetas = f"THETA({len(estimates.thetas) + 1})" in final and bool(estimates.thetas)
    if not set(by_label) <= set(final) or (has_more_thetas and "PRIOR" not in control.texts):
        hint = "Move it away to import the initial estimates."
        raise InputError(f"{path} holds the results of another model. {hint}")
    for label, estimate in by_label.items():
        if not estimate.is_fixed and math.isfinite(final[label]):
            estimate.value = final[label]
            if 0 < errors.get(label, 0) < _MISSING_STANDARD_ERROR:
                estimate.standard_error = errors[label]
    return path


def read_listing_counts(control: ControlStream) -> tuple[Path, dict[str, int]] | None:
    """Return the run's listing, and the counts of subjects and observations that it reports."""
    for suffix in (".lst", ".res", ".out"):
        path = control.run_directory / (control.path.stem + suffix)
        text = path.read_text(encoding="latin-1") if path.is_file() else ""
        section = re.search(
            rf"(?s)PROBLEM NO\.:\s*{control.problem}\s(.*?)(PROBLEM NO\.:|\Z)", text
        )
        counts = {
            name: int(match[1])
            for name, label in _LISTING_COUNTS.items()
            if section and (match := re.search(rf"TOT\. NO\. OF {label}:\s*(\d+)", section[1]))
        }
        if counts:
            return path, counts
    return None


def read_prediction_table(control: ControlStream) -> PredictionTable | None:
    """Read the first $TABLE file that exists and has PRED for every record."""
    for text in control.get_texts("TABLE"):
        option = re.search(r"""(?i)\bFILE\s*=?\s*("[^"]*"|'[^']*'|[^\s,]+)""", text)
        if not option or _SUBSET_OPTIONS.search(text.replace(option[0], "").upper()):
            continue
        path = control.run_directory / option[1].strip("\"'")
        if path.is_file() and (table := _parse_table(path)):
            return table
    return None


def _parse_table(path: Path) -> PredictionTable | None:
    text = path.read_text(encoding="latin-1")
    rows = [line.replace(",", " ").split() for line in text.splitlines() if "TABLE NO" not in line]
    if not rows or "PRED" not in (header := rows[0]):
        return None
    try:
        cells = [Decimal(row[header.index("PRED")]) for row in rows if row and row != header]
    except (InvalidOperation, IndexError):  # a format whose fields run together
        return None
    exponents = [cell.as_tuple().exponent for cell in cells]
    resolution = [10.0**x if isinstance(x, int) and x < 300 else math.nan for x in exponents]
    return PredictionTable(path, np.array(cells, dtype=float), np.array(resolution))
