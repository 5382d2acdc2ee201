"""The model library, and `stangen init`."""

import io

import pandas as pd
import pytest
from click.testing import CliRunner

import stangen
from scripts import simulate_example_data as example_data
from stangen.cli import main

NAMES = sorted(example_data.TRUE_VALUES)


def run_init(*arguments):
    return CliRunner().invoke(main, ["init", *map(str, arguments)])


def test_init_lists_every_model_that_has_true_values():
    assert sorted(stangen.library()) == NAMES
    result = run_init()
    assert result.exit_code == 0
    assert "One compartment after an intravenous bolus.\n" in result.output


@pytest.mark.parametrize("name", NAMES)
def test_copied_model_is_valid(name, tmp_path):
    spec, *data = stangen.init(name, tmp_path / "new café")
    explanation = stangen.check(spec)
    assert "is valid" in explanation
    assert str(data[0]) in explanation


@pytest.mark.parametrize("existing", ["iv_one.yaml", "data/iv_one.csv"])
def test_init_writes_nothing_if_a_file_exists(existing, tmp_path):
    user_file = tmp_path / existing
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text("mine")
    result = run_init("iv_one", "-o", tmp_path)
    assert result.exit_code == 2
    assert str(user_file) in result.output
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


@pytest.mark.parametrize("name", ["Freiberg", "../examples/friberg"])
def test_an_unknown_name_is_refused(name, tmp_path):
    result = run_init(name, "-o", tmp_path)
    assert result.exit_code == 2
    assert "`stangen init` lists them" in result.output
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", example_data.DESIGNS)
def test_the_data_come_from_the_script(name):
    simulated = pd.read_csv(
        io.StringIO(example_data.format_csv(example_data.simulate_dataset(name, 3)))
    )
    saved = pd.read_csv(example_data.DATA / f"{name}.csv", nrows=len(simulated))
    labels = simulated.columns.intersection(["GENOTYPE"])
    assert simulated[labels].equals(saved[labels])
    values = [x.drop(columns=labels).replace(".", "nan").astype(float) for x in (simulated, saved)]
    pd.testing.assert_frame_equal(*values, rtol=2e-4)
