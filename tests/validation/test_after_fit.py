"""Prediction and the report at full size."""

import subprocess
import sys

import pytest

import stangen
from stangen import resources
from tests.helpers import bolus

pytestmark = pytest.mark.validation

EXAMPLES = resources.get_resource_directory("examples")


def test_phase_2_predicts_the_children_of_phase_3(tmp_path):
    fit = stangen.fit(EXAMPLES / "somatrogon.yaml", tmp_path / "fit", seed=1)
    table = stangen.predict(fit, data=EXAMPLES / "data" / "somatrogon_phase3.csv")
    observed = table[table["EVID"] == 0]
    coverage = observed["DV"].between(observed["DV_q5"], observed["DV_q95"]).mean()
    print(f"{coverage:.1%} of {len(observed)} observations")
    assert observed["ID"].nunique() == 109
    assert 0.86 <= coverage <= 0.94


def test_a_report_of_2000_subjects_fits_in_2_gb():
    fit = bolus.run_fit(bolus.simulate_trial(2000), draws=250)
    # A separate process, which prints its peak RSS in KiB.
    script = "import resource, stangen, sys; stangen.report(sys.argv[1]); "
    script += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    process = subprocess.run(
        [sys.executable, "-c", script, fit.path], capture_output=True, check=True
    )
    assert int(process.stdout) < 2e9 / 1024
    assert "2,000 subjects" in (fit.path / "report.html").read_text()
