"""The torsten target on a real Torsten, against NONMEM, the oracle and the stan target."""

import os
from functools import cache

import numpy as np
import pandas as pd
import pytest

from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.errors import DataError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers import oracle
from tests.helpers import structures as s
from tests.helpers.densities import EXAMPLES, compute_densities
from tests.helpers.nonmem_scenarios import (
    STRUCTURES,
    load_scenarios,
    needs_scenarios,
    parametrize_scenarios,
)
from tests.helpers.predictions import assert_gradient_matches_differences, predict_typical_values
from tests.helpers.schedules import EVERY_EVENT, generate_random_table

pytestmark = pytest.mark.skipif(
    not os.environ.get("STANGEN_TORSTEN"), reason="STANGEN_TORSTEN names no Torsten CmdStan"
)

TORSTEN = {"target": "torsten"}
UNSUPPORTED_SCENARIO = "modelled_rate_varies_addl"
NO_SUPERPOSITION = tuple(event for event in EVERY_EVENT if event != "ss2")
# Its derivative reads t, and its lag moves the events.
WANING = s.Structure(
    "waning",
    {"central": {"volume": "v", "clearance": "cl * (1 + sin(t / 5) / 2)", "lag": "lag1"}},
    "central / v",
    s.INTRAVENOUS.system,
)
NO_DEPOT = s.Structure(
    "no_depot",
    s.CENTRAL | s.SHALLOW,
    "central / v",
    s.build_linear_system(
        2,
        lambda r: [(0, None, r.CL / r.V), (0, 1, r.Q2 / r.V), (1, 0, r.Q2 / r.V2)],
        lambda x, r: x[0] / r.V,
    ),
)
CASES = {
    "onecpt": (s.ORAL.add_modifiers(), EVERY_EVENT),
    "two routes": (s.PARALLEL, EVERY_EVENT),
    "twocpt": (NO_DEPOT, EVERY_EVENT),
    "linode": (s.THREE_COMPARTMENT.add_modifiers(), EVERY_EVENT),
    "coupled": (s.TURNOVER, NO_SUPERPOSITION),
    "rk45": (s.TURNOVER.add_modifiers(), NO_SUPERPOSITION),
}


def generate_supported_table(structure, events, seed=1, subjects=80, ties=True):
    """Random subjects, without those that the Torsten backend rejects."""
    table = generate_random_table(structure, seed, subjects, events, ties=ties)
    model = lower_spec(load_spec(structure.build_spec(**TORSTEN)))
    records = read_records(model, table, need_dv=False)
    program, supported_ids = generate_program(model, records), []
    for subject in table.ID.unique():
        try:
            program.build_stan_data(records, rows=np.flatnonzero(table.ID.eq(subject)))
            supported_ids.append(subject)
        except DataError:
            pass
    assert len(supported_ids) > 0.6 * subjects
    return table[table.ID.isin(supported_ids)].reset_index(drop=True)


@cache
def predict_scenarios(name):
    structure = STRUCTURES[name]
    tables = [
        scenario.table
        for scenario in load_scenarios()
        if scenario.structure == name and scenario.name != UNSUPPORTED_SCENARIO
    ]
    if name in ("oral", "three"):  # then it is the program of the random schedules too
        tables.append(generate_supported_table(structure, EVERY_EVENT))
    table = pd.concat(tables, ignore_index=True)
    return (
        table.assign(PRED=predict_typical_values(structure.build_spec(**TORSTEN), table))
        .groupby("SCENARIO")
        .PRED
    )


@needs_scenarios
@parametrize_scenarios
def test_matches_nonmem(scenario):
    if scenario.name == UNSUPPORTED_SCENARIO:
        with pytest.raises(DataError, match="RATE = -1"):
            predict_typical_values(STRUCTURES["oral"].build_spec(**TORSTEN), scenario.table)
    else:
        scenario.assert_matches(
            predict_scenarios(scenario.structure).get_group(scenario.name).to_numpy()
        )


@pytest.mark.parametrize(("carry", "seed"), [("backward", 1), ("forward", 2)])
@pytest.mark.parametrize("case", CASES)
def test_predictions_match_the_oracle(case, carry, seed):
    structure, events = CASES[case]
    table = generate_supported_table(structure, events, seed)
    expected = oracle.predict_rows(structure.system, table, carry)
    actual = predict_typical_values(structure.build_spec(data={"carry": carry}, **TORSTEN), table)
    # Some subjects' rates tie, where Torsten's closed forms keep about half of their digits.
    tolerance = 1e-5 if structure.system.matrix is None else 1e-6
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize("case", [*CASES, "clock"])
def test_gradient_matches_finite_differences(case):
    structure, events = CASES.get(case, (WANING, ("bolus", "addl", "rate", "reset")))
    table = generate_supported_table(structure, events, seed=3, ties=False)
    # Tied rates are left to the test above.
    table = table.assign(
        DV=1.0 * table.EVID.eq(0), **({"KA": table.KA * 1.1} if "KA" in table else {})
    )
    spec = structure.build_spec(**TORSTEN)
    accuracy = {} if case in list(CASES)[:4] else {"step": 1e-5, "tolerance": 1e-3}
    assert_gradient_matches_differences(spec, table, **accuracy)


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("somatrogon", [], 1e-9),
        ("somatrogon", ["threading=true"], 1e-9),
        ("bcva_trial", [], 1e-5),
    ],
)
def test_both_targets_have_the_same_density(name, settings, tolerance):
    spec = EXAMPLES / f"{name}.yaml"
    density, gradient = compute_densities(spec, "target=torsten", *settings, shards=3)
    expected_density, expected_gradient = compute_densities(spec, grid=3)
    np.testing.assert_allclose(
        density - density[0], expected_density - expected_density[0], tolerance
    )
    scale = np.abs(expected_gradient).max()
    np.testing.assert_allclose(gradient, expected_gradient, tolerance, tolerance * scale / 100)
