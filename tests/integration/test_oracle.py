"""Validate the oracle against NONMEM's predictions."""

from tests.helpers import oracle
from tests.helpers.nonmem_scenarios import (
    STRUCTURES,
    load_scenarios,
    needs_scenarios,
    parametrize_scenarios,
)

pytestmark = needs_scenarios


def test_all_scenarios_are_found():
    assert len(load_scenarios()) == 71


@parametrize_scenarios
def test_oracle_matches_nonmem(scenario):
    scenario.assert_matches(
        oracle.predict_rows(STRUCTURES[scenario.structure].system, scenario.table)
    )
