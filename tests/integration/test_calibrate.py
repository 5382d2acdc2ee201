import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import stangen
from stangen.cli import main
from stangen.errors import InputError
from stangen.reporting.calibration import Calibration
from tests.helpers import bolus

SHORT_RUN = {"chains": 1, "draws": 300, "seed": 1}


def test_calibration_passes_uniform_ranks_but_not_narrow_intervals_or_failed_fits():
    rng = np.random.default_rng(0)
    uniform = pd.DataFrame(rng.random((100, 8)), columns=list("abcdefgh"))
    assert Calibration(uniform, 0, []).passed
    assert not Calibration(uniform, 0, ["no start"] * 10).passed
    narrow = Calibration(uniform.assign(c=rng.beta(0.4, 0.4, 100)), 0, [])
    assert not narrow.passed
    assert "the ranks of c are not uniform" in str(narrow)


def test_a_wrong_prior_fails_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bolus.simulate_trial(4).drop(columns=["DV", "BLQ"]).to_csv("design.csv", index=False)
    (tmp_path / "truth.yaml").write_text(json.dumps(bolus.build_spec()))
    command = "calibrate truth.yaml --simulate-from truth.yaml --data design.csv --simulations 10"
    command += " --set constants.prior_CL=3 --set constants.prior_CL_sd=0.1"
    result = CliRunner().invoke(main, f"{command} --chains 1 --draws 100 --seed 1")
    assert result.exit_code == 1, result.output
    assert "Failed: the ranks of CL" in result.output
    ranks = pd.read_csv("calibration/ranks.csv")
    assert len(ranks) == 10
    assert ranks["CL"].mean() < 0.15
    assert {"first eta_V", "log likelihood"} < set(ranks)
    assert (tmp_path / "calibration/ecdf.png").read_bytes().startswith(b"\x89PNG")


def test_a_log_likelihood_cannot_be_simulated():
    model = bolus.build_spec(
        observations={"y": {"log_likelihood": "-(DV - central / V)^2 / SIGMA"}}
    )
    with pytest.raises(InputError, match="y cannot be simulated"):
        stangen.calibrate(model, data=bolus.simulate_trial(4))


@pytest.mark.validation
@pytest.mark.parametrize(
    "form", ["auto", "centered", "semi_centered", "non_centered", "conditional"]
)
def test_every_parameterization_is_calibrated(form):
    model = bolus.build_spec(parameterization=form)
    result = stangen.calibrate(model, data=bolus.simulate_trial(6), simulations=40, **SHORT_RUN)
    print(result)
    assert result.passed


@pytest.mark.validation
def test_a_model_that_lacks_its_covariate_fails_on_a_cluster():
    from distributed import LocalCluster

    design = bolus.simulate_trial(6).assign(FLAT=70)
    wrong = bolus.build_spec(data={"columns": {"WT": "FLAT"}})
    options = {"data": design, "simulations": 40, "simulate_from": bolus.build_spec()}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        result = stangen.calibrate(
            wrong, scheduler=cluster.scheduler_address, **options, **SHORT_RUN
        )
    print(result)
    assert not result.failures
    assert not result.table.loc["omega_CL", "uniform"]
