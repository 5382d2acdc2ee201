"""`simulate --typical` against the predictions that NONMEM printed."""

from functools import cache

import numpy as np
import pandas as pd

from tests.helpers.nonmem_scenarios import (
    STRUCTURES,
    load_scenarios,
    needs_scenarios,
    parametrize_scenarios,
)
from tests.helpers.predictions import RK45, predict_typical_values
from tests.helpers.runtimes import parametrize_runtimes
from tests.helpers.schedules import generate_random_table

pytestmark = needs_scenarios


def select_structure(scenario, adaptive):
    """One adaptive program serves all linear models: unused compartments get zero rates."""
    return "three" if adaptive and scenario.structure == "oral" else scenario.structure


@cache
def predict_scenarios(name, adaptive, runtime):
    """Predict all the scenarios of one structure in one run."""
    structure = STRUCTURES[name]
    tables = [
        scenario.table
        for scenario in load_scenarios()
        if select_structure(scenario, adaptive) == name
    ]
    if name != "warfarin" and not adaptive:
        # Every kind of event in the data gives the most general program.
        tables.append(generate_random_table(structure, seed=1, subjects=60))
    table = pd.concat(tables, ignore_index=True)
    spec = structure.build_spec(**(RK45 if adaptive else {}))
    return table.assign(PRED=predict_typical_values(spec, table, runtime)).groupby("SCENARIO").PRED


def get_predictions(scenario, runtime, adaptive):
    if adaptive and runtime == "stanli":  # its load time grows faster than the step count
        spec = STRUCTURES[scenario.structure].build_spec(**RK45)
        return predict_typical_values(spec, scenario.table, runtime)
    by_scenario = predict_scenarios(select_structure(scenario, adaptive), adaptive, runtime)
    return by_scenario.get_group(scenario.name).to_numpy()


@parametrize_runtimes
@parametrize_scenarios
def test_matches_nonmem(scenario, runtime):
    scenario.assert_matches(get_predictions(scenario, runtime, adaptive=False))


@parametrize_runtimes
@parametrize_scenarios
def test_rk45_matches_the_default_solver(scenario, runtime):
    exact = get_predictions(scenario, runtime, adaptive=False)
    adaptive = get_predictions(scenario, runtime, adaptive=True)
    np.testing.assert_allclose(adaptive, exact, rtol=1e-5, atol=0)


@parametrize_runtimes
@parametrize_scenarios
def test_matches_nonmem_in_the_program_for_its_events(scenario, runtime):
    spec = STRUCTURES[scenario.structure].build_spec()
    scenario.assert_matches(predict_typical_values(spec, scenario.table, runtime))
