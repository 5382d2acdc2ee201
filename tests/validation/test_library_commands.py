"""Every library model fits, reports and predicts without a compiler."""

import numpy as np
import pytest

import stangen
from stangen.analysis.columns import find_dose_columns
from stangen.runtime import selection

pytestmark = pytest.mark.validation


@pytest.mark.parametrize("name", stangen.library())
def test_library_model_fits_reports_and_predicts_without_a_compiler(name, tmp_path, monkeypatch):
    def fail_to_compile(*_):
        pytest.fail("The default runtime tried to compile the program.")

    monkeypatch.setattr(selection, "_compile_executable", fail_to_compile)
    spec = stangen.init(name, tmp_path)[0]
    fit = stangen.fit(spec, tmp_path / "fit", chains=2, draws=100, seed=1)
    assert fit.run["runtime"] == "stanli"
    page = fit.report(tables=tmp_path / "tables").read_text(encoding="utf-8")
    assert all(parameter.name in page for parameter in fit.model.parameters)

    endpoints = fit.model.endpoints
    if any(endpoint.prediction is not None or endpoint.distribution for endpoint in endpoints):
        table = fit.predict(draws=50)[fit.records.observed]
        assert np.isfinite(table["IPRED_q50"].fillna(table["DV_q50"])).all()
    if fit.records.amt.any() and endpoints[0].prediction is not None:
        compartment, amount = int(fit.records.cmt.max()), fit.records.amt.max()
        regimen = {"amount": amount, "interval": 24, "doses": 2, "compartment": compartment}
        is_modelled = (fit.records.rate < 0).any()
        regimen |= {"rate": fit.records.rate.min()} if is_modelled else {"duration": 0}
        regimen["set"] = dict.fromkeys(find_dose_columns(fit.model, fit.records), amount)
        design = {"population": {"size": 20}, "regimens": {"daily": regimen}}
        assert np.isfinite(stangen.regimens(fit, design, draws=20).exposure["median"]).all()
