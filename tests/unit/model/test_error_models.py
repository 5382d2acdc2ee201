"""One record defines an error model for lowering, data checks, the schema and the program."""

import re

import pandas as pd
import pytest

import stangen
from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError
from stangen.model.error_models import ERROR_MODELS, ErrorArgument, ErrorModel
from tests.helpers.specs import BASE, build_model, write_spec

FLAGS = ("requires_positive_dv", "requires_nonzero_prediction", "is_additive", "is_multiplicative")
# The SD in the generated program, with the arguments SD and B, and the flags that are true.
EXPECTED = {
    "additive": ("SD", {"is_additive"}),
    "proportional": (
        "SD * abs(prediction) + 1e-100",
        {"requires_nonzero_prediction", "is_multiplicative"},
    ),
    "combined": ("sqrt(square(SD) + square(B * prediction))", set()),
    "combined_linear": ("SD + B * abs(prediction)", set()),
    "lognormal": (
        "SD",
        {"requires_positive_dv", "requires_nonzero_prediction", "is_multiplicative"},
    ),
    "box_cox": ("SD", {"requires_positive_dv", "requires_nonzero_prediction"}),
}
TRIAL_ARGUMENTS = (ErrorArgument("b", "sd"), ErrorArgument("p", "exponent", "residual exponent"))


@pytest.fixture
def register_model():
    count = len(ERROR_MODELS)
    yield ERROR_MODELS.append
    del ERROR_MODELS[count:]


def write_error_spec(directory, model):
    error = f"{model.name}({', '.join(['SD', 'B', 'C'][: len(model.arguments)])})"
    text = BASE.replace("proportional(SD)", error) + "constants: {B: 0.7, C: 0.2}\n"
    return write_spec(directory, text)


def render_sd(directory, model):
    """Return the SD argument of the vectorized density, as its defining expression."""
    [code] = stangen.render(write_error_spec(directory, model)).values()
    code = " ".join(code.split())
    call = r"normal_lpdf\(obs_[^;|]*\| [^;,]*, |log_mass = [^;]*, rep_vector\("
    sd = re.search(rf"(?:{call})(\w+)", code)[1]
    return re.search(r" error_sd = ([^;]*);", code)[1] if sd == "error_sd" else sd


def get_true_flags(model):
    return {flag for flag in FLAGS if getattr(model, flag)}


@pytest.mark.parametrize("model", ERROR_MODELS, ids=lambda model: model.name)
def test_error_model_has_expected_sd_and_flags(tmp_path, model):
    assert (render_sd(tmp_path, model), get_true_flags(model)) == EXPECTED[model.name]


def test_registered_model_is_rendered_checked_and_in_schema(tmp_path, register_model):
    register_model(model := ErrorModel("trial", TRIAL_ARGUMENTS, "b * abs(f)^p", "identity"))
    assert render_sd(tmp_path, model) == "SD * pow(abs(prediction), B) + 1e-100"
    assert get_true_flags(model) == {"requires_nonzero_prediction"}
    assert "error: trial(SD, B)" in str(stangen.check(write_error_spec(tmp_path, model)))
    assert "trial(b, p)" in str(stangen.schema())


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("trial(SD)", r"Write `trial\(b, p\)`"),
        ("trial(SD, -1)", "the residual exponent of conc is -1"),
    ],
)
def test_registered_model_has_its_arguments_validated(tmp_path, register_model, error, message):
    register_model(ErrorModel("trial", TRIAL_ARGUMENTS, "b * abs(f)^p", "identity"))
    with pytest.raises(SpecError, match=message):
        build_model(tmp_path, f"observations.conc.error={error}")


def test_registered_log_scale_model_rejects_nonpositive_dv(tmp_path, register_model):
    register_model(ErrorModel("trial", TRIAL_ARGUMENTS, "b / (1 + f)^p", "log"))
    model = build_model(tmp_path, "observations.conc.error=trial(SD, 1)")
    table = pd.DataFrame({"ID": 1, "TIME": [0, 1, 2], "AMT": [10, 0, 0], "DV": [None, 1, -1]})
    with pytest.raises(DataError, match="the trial error of conc"):
        read_records(model, table)
