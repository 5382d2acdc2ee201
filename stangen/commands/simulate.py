"""The `simulate` command."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.analysis.draws import JointDraws
from stangen.analysis.events import list_event_endpoints, replace_events, simulate_events
from stangen.arrays import Floats, Mask
from stangen.commands.inputs import DataSource, PathLike, load_model, load_records, select_runtime
from stangen.commands.outputs import validate_output_path, write_table
from stangen.dataset.computed import require_independent_observations
from stangen.dataset.records import Records
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import build_initial_population, build_zero_effects, draw_effects
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Censoring, IntervalCensoring, Model
from stangen.model.text import format_expression
from stangen.model.tree import Call, Number, Ref
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource

log = logging.getLogger(__name__)


def simulate(
    spec: SpecSource,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
    typical: bool = False,
    seed: int | None = None,
    runtime: RuntimeChoice = "auto",
) -> pd.DataFrame:
    """Simulate the data's rows at the spec's `init` values.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    output
        CSV file to write. Default: write nothing.
    data, variant, overrides, target
        As in `stangen.check`.
    typical
        Add only PRED, on every row, after that row's event.
    seed
        Random seed. Default: a new one.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    DataFrame
        The data, with PRED, IPRED and a simulated DV on the observation rows.

    Examples
    --------
    >>> import stangen
    >>> table = stangen.simulate("oral_one.yaml", seed=1)
    >>> list(table.columns[-3:])
    ['DV', 'PRED', 'IPRED']
    """
    model = select_runtime(load_model(spec, variant, overrides, target, data), runtime)
    if not typical:
        require_independent_observations(model)
    records = load_records(model, data, need_dv=False)
    if output is not None:
        validate_output_path(output, [spec, model.data.file, data])
    population, no_eta = build_initial_population(model), build_zero_effects(model, records)
    table = records.table.copy()

    def expand_to_rows(values: Floats) -> Floats:
        filled = np.full(len(table), np.nan)
        filled[rows] = values[0]
        return filled

    rows = np.flatnonzero(records.endpoint >= 0 if typical else records.observed)
    outputs = evaluate_model(model, records, population, no_eta, rows=rows)
    table["PRED"] = expand_to_rows(outputs["ipred"])
    if not typical:
        rng = np.random.default_rng(seed)
        eta = draw_effects(model, records, population, rng)
        outputs = evaluate_model(model, records, population, eta, seed=int(rng.integers(2**31)))
        table["IPRED"] = expand_to_rows(outputs["ipred"])
        table[model.data.columns.get("DV", "DV")] = expand_to_rows(outputs["replicate"])
        for index, endpoint in enumerate(model.endpoints):
            is_observed = records.observed & (records.endpoint == index)
            rules: list[Censoring | IntervalCensoring] = [*endpoint.censoring, *endpoint.intervals]
            for rule in rules:
                _update_censoring(model, table, rule, is_observed)
        if list_event_endpoints(model):
            table = _add_events(
                JointDraws(model, population, eta), replace(records, table=table), rng
            )
    if output is not None:
        write_table(output, table)
    return table


def _add_events(draws: JointDraws, records: Records, rng: np.random.Generator) -> pd.DataFrame:
    """Return the table with simulated events, up to each subject's last observation."""
    for endpoint in (indices := list_event_endpoints(draws.model)):
        events = simulate_events(draws, records, endpoint, rng)
        records = replace_events(draws.model, records, endpoint, events, 0)
    table = records.table.copy()
    table.loc[np.isin(records.endpoint, indices) & (records.dv != 0), ["PRED", "IPRED"]] = np.nan
    is_needed = pd.Series(records.observed[::-1]).groupby(records.subject[::-1]).cummax()
    return table[is_needed.to_numpy()[::-1]].reset_index(drop=True)


def _update_censoring(
    model: Model, table: pd.DataFrame, rule: Censoring | IntervalCensoring, rows: Mask
) -> None:
    """Make the censoring column follow the simulated DV, so that the table can be fitted."""

    def get_header(name: str) -> str:
        return model.data.columns.get(name, name)

    if isinstance(rule, IntervalCensoring):
        ends = rule.low, rule.high
    else:
        ends = (
            (Number(-np.inf), rule.limit) if rule.side == "below" else (rule.limit, Number(np.inf))
        )
    limits = [ref for ref in model.collect_dependencies(ends) if ref.kind == "column"]
    match rule.when:
        case _ if Ref("column", "DV") in model.collect_dependencies([rule.when]):
            return
        case _ if isinstance(rule, IntervalCensoring) and Ref("column", "DV") in limits:
            return
        case Ref("column", name):
            code = 1.0
        case Call("==", (Ref("column", name), Number(code))):
            pass
        case _:
            name = ""
    if not name or any(get_header(ref.name) not in table for ref in limits):
        condition = format_expression(rule.when)
        log.warning("Set the rows where %s yourself: DV is not censored.", condition)
        return
    numbers = {ref: pd.to_numeric(table[get_header(ref.name)], errors="coerce") for ref in limits}
    low, high = (evaluate_expression(model, end, numbers) for end in ends)
    is_censored = rows & table[get_header("DV")].between(low, high, inclusive="neither")
    uncensored = int(code == 0)
    flag = table.get(get_header(name), pd.Series(uncensored, index=table.index))
    table[get_header(name)] = flag.mask(rows & (flag == code), uncensored).mask(is_censored, code)
