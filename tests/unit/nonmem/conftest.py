"""Fixtures that import a control stream and return its model."""

import pytest

import stangen
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.control_streams import ONE_COMPARTMENT_PK, TABLE, build_control_stream
from tests.helpers.paths import DATA_DIRECTORY


@pytest.fixture
def import_case(tmp_path):
    def import_model(name, file_name="run.ctl"):
        path = DATA_DIRECTORY / "cases" / "nonmem" / name / file_name
        return lower_spec(load_spec(stangen.import_nonmem(path, tmp_path / "run.yaml")))

    return import_model


@pytest.fixture
def import_stream(tmp_path):
    def import_model(
        pk=ONE_COMPARTMENT_PK, table=TABLE, subroutines="ADVAN1 TRANS2", options=None, **records
    ):
        records.setdefault("INPUT", " ".join(table.columns))
        table.to_csv(tmp_path / "data.csv", index=False, na_rep=".")
        (tmp_path / "run.ctl").write_text(build_control_stream(subroutines, pk, **records))
        paths = tmp_path / "run.ctl", tmp_path / "run.yaml"
        return lower_spec(load_spec(stangen.import_nonmem(*paths, **options or {})))

    return import_model
