"""From a file or a DataFrame to checked records."""

import io
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Mask
from stangen.dataset import compatibility, conventions, covariates
from stangen.dataset.arms import add_arm_sizes
from stangen.dataset.cells import Column
from stangen.dataset.computed import add_computed_columns
from stangen.dataset.covariates import ColumnUsage, list_occasion_columns
from stangen.dataset.doses import compute_dose_histories
from stangen.dataset.events import select_event_rows
from stangen.dataset.fingerprints import validate_new_observations
from stangen.dataset.items import read_items, resolve_defaults
from stangen.dataset.labels import check_category_levels, check_fitted_levels, check_labels
from stangen.dataset.missing import blank_missing_codes, check_ignored_codes, check_missing_codes
from stangen.dataset.observations import read_observations
from stangen.dataset.records import Items, Observations, Records
from stangen.dataset.resets import insert_resets
from stangen.dataset.table import RawDataset, match_headers, normalize_header, read_table
from stangen.dataset.units import attach_units, find_units_row
from stangen.dataset.view import ITEMS, DatasetView, find_compared_labels, list_column_names
from stangen.errors import DataError, InputError
from stangen.model.computed_columns import list_source_columns
from stangen.model.dose_history import list_computed_columns
from stangen.model.model import AggregateData, Model
from stangen.model.structure.analysis import list_endpoint_expressions


def read_records(
    model: Model,
    source: str | Path | pd.DataFrame | RawDataset | None = None,
    *,
    need_dv: bool = True,
    fitted: Records | None = None,
    stored: bool = False,
) -> Records:
    """Read the spec's data, or `source`, and report all of its problems in one DataError.

    Without `need_dv` the data are a design: DV may be absent, and every EVID 0 row counts as
    observed unless its MDV is 1. New data for a fit may use the spec's name for a renamed column,
    unless that name meant another column in the `fitted` data. `stored` data are a fit's own:
    they are UTF-8, and are not checked for ambiguity again.
    """
    view = insert_resets(
        read_retained_rows(model, source, need_dv=need_dv, fitted=fitted, stored=stored)
    )
    used_names = _require_columns(view, need_dv)

    items = conventions.apply_infusion_times(view, read_items(view))
    # Invalid items cannot be expanded into doses; their errors are raised below.
    history = dict.fromkeys(list_computed_columns(model), np.ones(view.row_count))
    view.resolved |= history if view.errors.messages else compute_dose_histories(model, items)
    covariates.fill_missing_cells(view, items.subject)
    computed = add_computed_columns(view, items.subject)
    compatibility.check_refuse_condition(view, need_dv)
    observations = select_event_rows(view, items, read_observations(view, items.evid, need_dv))
    columns = computed | _read_model_columns(view, items, observations, need_dv)
    conventions.check_dose_columns(view, items)
    if need_dv or fitted is not None:
        conventions.check_censoring_columns(view, observations, items.evid)
        conventions.check_pooled_endpoints(view, observations)
        for index in range(len(model.endpoints)):
            is_measured = observations.find_observed_rows(index) & ~observations.is_any_censored
            check_missing_codes(view, "DV", is_measured, covariates.list_prediction_exprs(model))
    compatibility.check_initial_time(view, items)
    compatibility.check_dose_column(view)
    compatibility.check_dose_history(view, items)
    compatibility.check_steady_state(view, items)
    compatibility.check_superposition(view, items)
    if need_dv:
        compatibility.check_estimable(view, items, observations)
    view.errors.raise_if_any()

    columns |= {name: view.get_values(name) for name in ("TIME", "DV", "AMT", *history)}
    output, notes = _build_output_table(view, used_names), tuple(view.notes)
    records = Records(
        table=output, columns=columns, notes=notes, **vars(items), **vars(observations)
    )
    records = replace(records, group_columns=_list_group_columns(model))
    if model.joint_prior and need_dv and not stored:
        validate_new_observations(records, model.joint_prior.fingerprints)
    if model.aggregate and fitted is None:
        records = replace(records, arms=_read_arms(model, model.aggregate, records))
    return records


def _read_arms(model: Model, aggregate: AggregateData, records: Records) -> Records:
    source = aggregate.file or pd.read_csv(io.StringIO(aggregate.table), dtype=str, na_filter=False)
    return add_arm_sizes(model, read_records(model, source, need_dv=False, fitted=records))


def read_retained_rows(
    model: Model,
    source: str | Path | pd.DataFrame | RawDataset | None,
    *,
    need_dv: bool = True,
    fitted: Records | None = None,
    stored: bool = False,
) -> DatasetView:
    """Return the unvalidated rows that are neither comments nor ignored."""
    if source is None and (source := model.data.file) is None:
        raise InputError("The spec names no data. Add data: FILE to it, or pass --data FILE.")
    required = [model.data.columns.get(name, name) for name in ("ID", "TIME")]
    aliases = {
        header: name
        for name, header in model.data.columns.items()
        if fitted and not match_headers(name, list(fitted.table.columns))
    }
    encoding = None if stored else model.data.encoding
    table = read_table(source, required, aliases, encoding=encoding, is_stored=stored)
    view = DatasetView(model, blank_missing_codes(model, table), fitted=fitted, is_stored=stored)
    return _filter_rows(view, need_dv)


def find_unused_headers(model: Model, records: Records) -> list[str]:
    """List the headers that the model does not read, so that users can spot a misnamed item."""
    headers = [name for name in records.table.columns if name and normalize_header(name) != "c"]
    names = [name for name in conventions.INFUSION_TIME_COLUMNS if name not in model.data.unused]
    names += [*ITEMS, "DATE", *_list_referenced_columns(model)]
    names = [model.data.columns.get(name, name) for name in names]
    used = {header for name in names for header in match_headers(name, headers)}
    return [header for header in headers if header not in used]


def _list_group_columns(model: Model) -> frozenset[str]:
    return frozenset(block.per for block in model.blocks if block.per and block.is_group)


def _list_referenced_columns(model: Model) -> list[str]:
    names = list_column_names(model, covariates.list_all_exprs(model))
    return names + list_occasion_columns(model) + list_source_columns(model.data.computed)


def _filter_rows(view: DatasetView, need_dv: bool) -> DatasetView:
    """Drop comment, units and ignored rows, before their cells are validated."""
    model, table = view.model, view.table
    is_comment = _find_comment_rows(view)
    is_units_row = find_units_row(view, is_comment)
    view.add_error(
        table.ragged & ~is_comment & ~is_units_row,
        f"The row does not have the header's {len(table.columns)} cells. Write a missing value "
        "as a dot, quote text that holds the separator, and save without row names.",
    )
    retained = ~is_comment & ~is_units_row & ~table.ragged
    is_dose = view.get_column("AMT").numbers > 0
    dropped = {"as comments": is_comment, "as units": is_units_row}
    if (ignore := model.data.ignore) is not None:
        resolve_defaults(view)
        view.require_columns(list_column_names(model, [ignore]))
        check_labels(view.replace_table(table.select_rows(retained)), [ignore], is_ignore=need_dv)
        dropped["by ignore"] = retained & view.evaluate_condition(ignore, retained, "ignore")
        check_ignored_codes(view, ignore, dropped["by ignore"])
        retained &= ~dropped["by ignore"]
    view.notes += [
        f"Rows left out {reason}: {rows.sum():,} ({np.sum(rows & is_dose):,} with a dose)."
        for reason, rows in dropped.items()
        if rows.any()
    ]
    if not retained.any():
        view.errors.raise_if_any()
        raise DataError(" ".join([f"{table.source} has no rows to use.", *view.notes]))
    filtered = view.replace_table(attach_units(table, is_units_row).select_rows(retained))
    resolve_defaults(filtered)
    return filtered


def _find_comment_rows(view: DatasetView) -> Mask:
    """Rows that start with #, or are flagged in a column C that the spec does not use itself."""
    first_column, model = view.table.columns[0], view.model
    is_comment: Mask = first_column.match_cells(r"^#(?![A-Z/0]+[!?]$|N/A$)")
    if "c" in map(str.casefold, [*_list_referenced_columns(model), *model.data.columns.values()]):
        return is_comment
    for column in view.table.columns:
        if normalize_header(column.header) != "c":
            continue
        is_flagged = column.match_cells("^[Cc]")
        is_other = column.non_numeric & ~is_flagged & ~is_comment
        if column is first_column:
            cause = "The comment column C holds text that does not start with C. Write C to leave "
            view.add_error(is_other, cause + "the row out, or a dot to keep it.", column.text)
        if column is first_column or not (is_other.any() or is_flagged.all()):
            is_comment = is_comment | is_flagged
    return is_comment


def _require_columns(view: DatasetView, need_dv: bool) -> list[str]:
    model = view.model
    exprs = covariates.list_prediction_exprs(model) + covariates.list_selector_exprs(model)
    exprs += covariates.list_censoring_exprs(model) if need_dv else []
    names = list_column_names(model, exprs)
    names += [block.per for block in model.blocks if block.per]
    names += list_source_columns(model.data.computed)
    if need_dv:
        names += ["DV", *model.data.fill]
    optional = list_computed_columns(model) + ([] if need_dv else ["DV"])
    view.require_columns(name for name in names if name not in optional)
    # A renamed item that is not there would take its default. A design needs only its amounts,
    # and any item that it holds under the wrong name.
    items = [name for name in ITEMS if need_dv or name == "AMT" or view.table.find_column(name)]
    renamed = [name for name in model.data.columns if name in items]
    if absent := [name for name in renamed if not view.has_column(name)]:
        raise view.make_missing_column_error(absent)
    return names


def _read_model_columns(
    view: DatasetView, items: Items, observations: Observations, need_dv: bool
) -> dict[str, AnyArray]:
    model = view.model
    usages = [
        ColumnUsage(covariates.list_dynamics_exprs(model), view.all_rows),
        ColumnUsage(covariates.list_dose_modifiers(model), view.all_rows, dose_rows=items.amt > 0),
    ]
    usages += [
        ColumnUsage(list_endpoint_expressions(endpoint), observations.find_observed_rows(index))
        for index, endpoint in enumerate(model.endpoints)
    ]
    exprs = covariates.list_prediction_exprs(model) + covariates.list_selector_exprs(model)
    check_labels(view, exprs, must_occur=need_dv)
    check_labels(view, covariates.list_censoring_exprs(model))
    columns = covariates.read_columns(view, usages, need_dv)
    required_rows = covariates.find_required_rows(model, usages)
    if view.fitted is not None:
        check_fitted_levels(view, view.fitted, required_rows)
    else:
        check_category_levels(view, required_rows)
    limit_names = covariates.list_limit_columns(model)
    numeric_rows = dict.fromkeys(limit_names, observations.is_any_censored) | required_rows
    numeric_rows.pop("DV", None)  # checked by endpoint
    numeric_rows |= dict.fromkeys(["TIME", *list_occasion_columns(model)], view.all_rows)
    for name, rows in numeric_rows.items():
        if name not in find_compared_labels(model, exprs):
            check_missing_codes(view, name, rows, exprs)
    for name in dict.fromkeys(block.per for block in model.blocks if block.per):
        column = view.get_column(name)
        covariates.report_missing(view, name, column.missing)
        levels = columns.setdefault(name, column.levels)
        is_changed = np.r_[False, (levels[1:] != levels[:-1]) & (np.diff(items.subject) == 0)]
        if name in _list_group_columns(model):
            cause = f"{column.header} changes within the subject, but each subject is in one group."
            view.add_error(is_changed & ~column.missing, cause, column.text)
            if need_dv and len(pd.unique(levels)) < 2:
                view.errors.messages.append(
                    f"{column.header} has only one level, so its group effect cannot be told from "
                    "the population value. Remove that effect."
                )
        elif need_dv and not is_changed.any():
            view.errors.messages.append(
                f"{column.header} never varies within a subject, so an effect per {name} cannot "
                "be told from a between-subject effect. Remove per, or name the occasion column."
            )
    return columns


def _build_output_table(view: DatasetView, used_names: Collection[str]) -> pd.DataFrame:
    """Build `Records.table`, with the spec's spelling of headers and numeric dtypes."""
    headers = {view.find_column(name): view.get_header(name) for name in (*used_names, *ITEMS)}
    labels = find_compared_labels(view.model, covariates.list_all_exprs(view.model))
    text_columns = {view.find_column(name) for name in labels}
    columns = [column for column in view.table.columns if column.header or any(column.text)]
    cells = [column.text if column in text_columns else _infer_dtype(column) for column in columns]
    if (ids := view.get_column("ID")) not in text_columns:
        are_integers = all(re.fullmatch(r"0|[1-9]\d{0,14}", text) for text in pd.unique(view.ids))
        cells[columns.index(ids)] = view.ids.astype(np.int64) if are_integers else view.ids
    table = pd.DataFrame(dict(enumerate(cells)))
    return table.set_axis([headers.get(column, column.header) for column in columns], axis=1)


def _infer_dtype(column: Column) -> AnyArray:
    numbers = column.numbers
    if column.non_numeric.any() or np.any(np.abs(numbers) > 1e15):
        return column.text
    if re.search(r"\n0\d", "\n".join(["", *column.unique_cells])):  # a code such as site 007
        return column.text
    return numbers.astype(np.int64) if np.all(numbers % 1 == 0) else numbers
