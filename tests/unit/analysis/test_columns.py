"""The strata of a data column."""

import numpy as np
import pandas as pd
import pytest

from stangen.analysis.columns import format_level, split_strata
from stangen.dataset.reader import read_records
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec


@pytest.mark.parametrize("levels", [(1, 2), (20101, 20102), (0.12341, 0.12342)])
def test_each_level_has_its_own_stratum(levels):
    spec = {
        "parameters": {"MU": {}},
        "observations": {"y": {"prediction": "MU", "error": "additive(1)"}},
        "priors": {"MU": "normal(0, 1)"},
    }
    model = lower_spec(load_spec(spec))
    data = pd.DataFrame({"ID": [1, 2], "TIME": 0, "DV": 1.0, "STUDY": levels})
    strata = split_strata(model, read_records(model, data), "STUDY")
    assert list(strata) == [f"STUDY = {level}" for level in levels]
    np.testing.assert_array_equal(list(strata.values()), [[True, False], [False, True]])


@pytest.mark.parametrize(("level", "expected"), [(20101.0, "20101"), (70.123456, "70.12")])
def test_integer_levels_are_not_rounded(level, expected):
    assert format_level(level) == expected
