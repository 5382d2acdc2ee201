"""Benchmark cases: a spec, its data, and their conversion to the baseline program's inputs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import ROOT
from scripts.simulate_example_data import simulate_dataset
from stangen.runtime.cmdstan.build import compile_program
from stangen.runtime.cmdstan.executable import CmdStanExecutable

EXAMPLES = ROOT / "examples"


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    spec: Path | dict
    load_table: Callable[[], pd.DataFrame | None]  # returns None if external data are unavailable
    build_baseline_data: Callable | None = None  # table -> Stan's data
    map_parameters: Callable = lambda _: {}  # generated -> baseline, where they differ
    reference: str | None = None
    runtime: str = "auto"  # of the generated program

    @cached_property
    def table(self):
        return self.load_table()

    @property
    def baseline_code(self):
        return Path(__file__).with_name("baselines").joinpath(f"{self.name}.stan").read_text()

    @property
    def baseline_data(self):
        data = self.build_baseline_data(self.table)
        return {name: np.asarray(values) for name, values in data.items()}

    def load_baseline(self):
        """Return the baseline, built with CmdStan's default flags, with its data."""
        binary = compile_program(self.baseline_code, build="stock")
        return CmdStanExecutable(binary).load_data(self.baseline_data)

    def to_baseline_parameters(self, non_centered):
        return non_centered | self.map_parameters(non_centered)


def read_example_data(name):
    return pd.read_csv(EXAMPLES / "data" / f"{name}.csv", na_values=".")


def read_external_data(name):
    if root := os.environ.get("STANGEN_REFERENCE_DATA"):
        return pd.read_csv(Path(root, "published-fits", f"{name}.csv"), na_values=".")
    return None


def replicate_subjects(table, subjects):
    number, ids = pd.factorize(table.ID)
    copies = (table.assign(ID=number + start) for start in range(0, subjects, len(ids)))
    return pd.concat(copies, ignore_index=True).query(f"ID < {subjects}")


def _build_subject_ranges(table):
    first = np.flatnonzero(~table.ID.duplicated())
    return {"J": len(first), "first": first + 1, "last": np.r_[first[1:], len(table)]}


def _build_record_data(table):
    obs = np.flatnonzero(table.DV.notna())
    rows = {"N": len(table), "time": table.TIME, "amt": table.AMT.fillna(0)}
    return (
        _build_subject_ranges(table)
        | rows
        | {"M": len(obs), "obs": obs + 1, "dv": table.DV.iloc[obs]}
    )


def _build_somatrogon_data(table):
    columns = {"evid": table.EVID, "cmt": table.CMT, "wt": table.WT, "ada": table.ADAT}
    return _build_record_data(table) | columns


def _build_rich_pk_data(table):
    subjects, censored = table.drop_duplicates("ID"), np.flatnonzero(table.BLQ == 1) + 1
    return _build_record_data(table) | {
        "B": len(censored),
        "censored": censored,
        "log_wt": np.log(subjects.WT / 70),
        "log_covariates": np.log(subjects[["EGFR", "AGE", "ALB"]] / [90, 35, 4.5]),
    }


def _build_bcva_data(table):
    visits = table[table.EVID == 0]
    times = visits.TIME.to_numpy(float).reshape(table.ID.nunique(), -1)
    concentrations = np.zeros_like(times)
    for dose in table[table.EVID == 1].itertuples():
        time_since_dose = times[dose.ID - 1] - dose.TIME
        concentrations[dose.ID - 1] += np.where(
            time_since_dose >= 0, dose.AMT / 0.004 * np.exp(-0.077 * time_since_dose), 0
        )
    scores = visits.DV.to_numpy().reshape(times.shape).T.ravel()
    return {
        "J": times.shape[0],
        "S": times.shape[1],
        "T": times.T,
        "C": concentrations.T,
        "y": scores,
    }


def _build_daily_dosing_data(table):
    rows = table.loc[table.index.repeat(table.ADDL + 1)]
    rows = rows.assign(TIME=rows.TIME + rows.II * rows.groupby(level=0).cumcount())
    return _build_record_data(rows.sort_values(["ID", "TIME"])) | {
        "wt": table.drop_duplicates("ID").WT
    }


def _build_single_dose_data(table):
    rows = table[table.EVID == 0]
    samples = {"M": len(rows), "time": rows.TIME, "dv": rows.DV}
    return _build_subject_ranges(rows) | samples | {"dose": table.AMT[table.EVID == 1]}


def _build_pkpd_data(table):
    concentrations = table.assign(subject=pd.factorize(table.ID)[0] + 1)[table.DVID == 1]
    return _build_single_dose_data(table[table.DVID != 1]) | {
        "M_pk": len(concentrations),
        "subject_pk": concentrations.subject,
        "time_pk": concentrations.TIME,
        "dv_pk": concentrations.DV,
    }


def _stack_parameters(parameters, pattern, names):
    return np.column_stack([parameters[pattern.format(name)] for name in names.split()])


def _transpose_z(parameters):
    return {"z": parameters["z"].swapaxes(1, 2)}


def _map_rich_pk_parameters(parameters):
    return _transpose_z(parameters) | {
        "beta": _stack_parameters(parameters, "{}_CL", "EGFR AGE ALB"),
        "omega": _stack_parameters(parameters, "omega_{}", "CL Q VC VP KA"),
        "L": parameters["L_Omega"],
    }


def _map_bcva_parameters(parameters):
    return _transpose_z(parameters) | {
        "omega": _stack_parameters(parameters, "omega_{}", "R0 k_in emax0")
    }


def simulate_daily_dosing():
    hours = 24 * np.array([0, 30, 90, 180, 270, 364]) + [2, -1, 1, 6, -1, 3]
    return simulate_dataset("oral_one", subjects=50, days=365, times=hours)


def _make_library_case(name, load, *fields):
    return Case(name, EXAMPLES / f"{name}.yaml", load, *fields)


CASES = [
    _make_library_case(
        "somatrogon",
        partial(read_example_data, "somatrogon_phase2"),
        _build_somatrogon_data,
        _transpose_z,
        "somatrogon_moderate",
    ),
    _make_library_case(
        "rich_pk",
        partial(read_external_data, "metrum_pk"),
        _build_rich_pk_data,
        _map_rich_pk_parameters,
        "rich_pk",
    ),
    _make_library_case(
        "bcva_trial",
        partial(read_example_data, "bcva_trial"),
        _build_bcva_data,
        _map_bcva_parameters,
        "bcva_trial",
    ),
    Case(
        "warfarin_pkpd",
        ROOT / "tests" / "data" / "published" / "warfarin_pkpd.yaml",
        partial(read_external_data, "warfarin_pkpd"),
        _build_pkpd_data,
    ),
    Case(
        "daily_dosing", EXAMPLES / "oral_one.yaml", simulate_daily_dosing, _build_daily_dosing_data
    ),
    _make_library_case(
        "michaelis_menten", partial(read_example_data, "michaelis_menten"), _build_single_dose_data
    ),
    _make_library_case("friberg", partial(read_example_data, "friberg"), _build_pkpd_data),
    # The remaining cases have no baseline.
    # This one has fewer samples than random effects, so SIGMA may be near 0.
    Case(
        "two_samples",
        EXAMPLES / "oral_one.yaml",
        partial(simulate_dataset, "oral_one", subjects=100, seed=1, times=[1.5, 167]),
    ),
    # Designs that the sampler was not tuned on.
    Case(
        "fresh_sparse",
        EXAMPLES / "oral_one.yaml",
        partial(simulate_dataset, "oral_one", subjects=80, seed=11, times=[2, 23, 170]),
    ),
    Case(
        "fresh_iv_two", EXAMPLES / "iv_two.yaml", partial(simulate_dataset, "iv_two", 40, seed=12)
    ),
    Case(
        "fresh_oral_two",
        EXAMPLES / "oral_two.yaml",
        partial(simulate_dataset, "oral_two", 30, seed=13),
    ),
    Case(
        "fresh_dense",
        EXAMPLES / "oral_one.yaml",
        partial(
            simulate_dataset, "oral_one", subjects=12, seed=2, times=np.geomspace(0.25, 190, 30)
        ),
    ),
]
CASES_BY_NAME = {case.name: case for case in CASES}


def select_baseline_cases(cases):
    return [case for case in cases if case.build_baseline_data]
