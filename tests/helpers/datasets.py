"""A minimal model and inline data for the dataset reader's tests."""

import pytest

from stangen.dataset.reader import read_records
from stangen.errors import DataError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec

CONCENTRATION = {"prediction": "central / V", "error": "additive(1)"}


def build_model(**keys):
    spec = {
        "name": "small",
        "compartments": {"central": {"volume": "V", "clearance": "CL"}},
        "parameters": {"CL": {"lower": 0}, "V": 10},
        "observations": {"conc": CONCENTRATION},
        "priors": {"CL": "normal(1, 1)"},
    }
    return lower_spec(load_spec(spec | keys))


def build_endpoint(**keys):
    return {"observations": {"conc": {k: v for k, v in (CONCENTRATION | keys).items() if v}}}


def build_factor(expression):
    return {"covariates": {"effect": {"factor": expression, "affects": "CL"}}}


def read_text_records(directory, text, need_dv=True, **keys):
    """Spaces in `text` separate its lines."""
    path = directory / "data.csv"
    path.write_text("\n".join(text.split()), encoding="utf-8")
    return read_records(build_model(**keys), path, need_dv=need_dv)


def get_error_message(directory, text, need_dv=True, **keys):
    with pytest.raises(DataError) as caught:
        read_text_records(directory, text, need_dv, **keys)
    return str(caught.value)
