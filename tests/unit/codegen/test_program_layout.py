"""The formatting, content and memory layout of generated programs."""

import re
import subprocess

import pytest

import stangen
from stangen.runtime.cmdstan.toolchain import find_toolchain
from tests.helpers.paths import ROOT_DIRECTORY


def test_program_omits_event_kinds_absent_from_data():
    [code] = stangen.render(ROOT_DIRECTORY / "examples/somatrogon.yaml").values()
    assert "dose_lag" in code
    assert not re.search(r"infusion|steady|\bode_|matrix_exp", code)


@pytest.fixture(scope="module")
def somatrogon_code():
    [code] = stangen.render(ROOT_DIRECTORY / "examples/somatrogon.yaml").values()
    return code


def test_header_states_the_model_as_equations(somatrogon_code):
    header = somatrogon_code.partition("functions {")[0]
    assert "d(peripheral)/dt = Q / VC * central - Q / VP * peripheral" in header
    assert "KA = population(KA) * exp(eta_KA)" in header
    assert "prediction: 1000 * central / VC; error: lognormal(SIGMA)" in header


def test_every_function_before_predict_has_args_and_returns(somatrogon_code):
    library = somatrogon_code.partition("functions {")[2].partition("  vector predict(")[0]
    functions = library.split("\n  }\n")[:-1]
    assert any("vector solve_amounts(" in function for function in functions)
    assert all("// Args:" in function and "// Returns:" in function for function in functions)


def test_code_outside_the_library_and_the_data_block_is_short(somatrogon_code):
    """Comments and blank lines do not count, so that the limit does not penalize documentation."""
    code = somatrogon_code[somatrogon_code.index("  vector predict(") :]
    code = re.sub(r"(?ms)^data \{.*?^\}", "", code)
    assert sum(bool(line.partition("//")[0].strip()) for line in code.splitlines()) <= 120


def test_every_integer_in_the_data_block_has_bounds(somatrogon_code):
    data_block = somatrogon_code.partition("\ndata {")[2].partition("\n}")[0]
    assert "array[n_obs] int<lower=1, upper=n_steps> obs_step;" in data_block
    assert not re.search(r"\bint ", data_block)


@pytest.mark.parametrize("name", ["somatrogon_moderate_auto", "rich_pk", "bcva_trial", "friberg"])
def test_program_matches_stanc_format_except_line_breaks(name):
    path = ROOT_DIRECTORY / f"generated/{name}.stan"
    command = [find_toolchain().stanc, "--auto-format", "--max-line-length=100000", path]
    formatted = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def split_statements(code):
        """Return each statement on one line, with its indentation."""
        lines = filter(None, (line.split("//")[0].rstrip() for line in code.splitlines()))
        return re.sub(r"(?<![;{}])\n +", " ", "\n".join(lines)).splitlines()

    assert split_statements(path.read_text(encoding="utf-8")) == split_statements(formatted)


@pytest.mark.parametrize(
    "name", ["somatrogon_moderate_auto", "rich_pk", "bcva_trial", "friberg", "inhibit_loss"]
)
def test_stanc_uses_struct_of_arrays_for_predictions(name, tmp_path):
    """Demotion of one vector to array-of-structs propagates to the rest and slows the gradient."""
    options = ["--O1", "--debug-mem-patterns", f"--o={tmp_path / 'model.hpp'}"]
    command = [find_toolchain().stanc, *options, ROOT_DIRECTORY / f"generated/{name}.stan"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"inline_predict_\w*solved\w*: (\w+)", listing)) == {"SoA"}
