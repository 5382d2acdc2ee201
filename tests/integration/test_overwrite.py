"""No command replaces or deletes a file that stangen did not write."""

import errno
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import stangen
from stangen.commands.outputs import write_table
from stangen.errors import InputError, StangenError
from stangen.fits.output_files import is_generated_file
from stangen.reporting.plots import style
from tests.helpers.normal_means import SPEC, write_files
from tests.helpers.paths import ROOT_DIRECTORY

SETTINGS = {"chains": 2, "draws": 20}


def read_tree(directory="."):
    paths = (path for path in Path(directory).rglob("*") if ".checkpoint" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def saved_fit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overwrite")
    fit = stangen.fit(write_files(directory), directory / "out", seed=1, **SETTINGS)
    stangen.report(fit)
    stangen.predict(fit, fit.path / "predictions.csv")
    return directory


@pytest.fixture(autouse=True)
def working_directory(saved_fit, tmp_path, monkeypatch):
    shutil.copytree(saved_fit, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def overwrite_fit(spec="means.yaml", **options):
    return stangen.fit(spec, "out", overwrite=True, seed=2, **SETTINGS, **options)


def test_overwrite_keeps_inputs_notes_and_nested_fits_and_deletes_the_report(caplog):
    shutil.copytree("out", "copy")
    Path("copy").rename("out/nested")
    shutil.copy("means.csv", "out/my.csv")
    Path("out/notes.txt").write_text("notes")
    before = read_tree("out")
    fit = overwrite_fit(data="out/my.csv")
    after = read_tree("out")
    assert fit.run["seed"] == 2
    assert before.keys() - after.keys() == {Path("out/report.html"), Path("out/individuals.csv")}
    assert all(after[path] == before[path] for path in after.keys() - set(fit.files))
    assert "not from the new fit: predictions.csv." in caplog.text
    assert not list(Path().glob(".*"))


def test_overwrite_keeps_user_files_that_are_named_like_the_report():
    for name in ("report.html", "individuals.csv"):
        Path("out", name).write_text("ID,NOTE\n")
    overwrite_fit()
    assert Path("out/report.html").read_text() == "ID,NOTE\n"
    assert Path("out/individuals.csv").read_text() == "ID,NOTE\n"


def test_a_fit_reruns_in_its_own_directory():
    assert overwrite_fit("out/spec.yaml").run["seed"] == 2


@pytest.mark.parametrize(
    ("spec", "options", "name"),
    [
        ("means.yaml", {"data": "out/data.csv", "overrides": ["data.ignore=TIME > 3"]}, "data.csv"),
        ("out/spec.yaml", {"overrides": ["priors.MU=normal(0, 3)"]}, "spec.yaml"),
    ],
)
def test_overwrite_does_not_change_an_input(spec, options, name):
    before = read_tree()
    with pytest.raises(InputError, match=f"{name} is an input"):
        overwrite_fit(spec, **options)
    assert read_tree() == before


@pytest.mark.parametrize("name", ["spec.yaml", "data.csv", "model.stan", "summary.csv"])
def test_overwrite_does_not_replace_an_edited_file(name):
    with Path("out", name).open("a") as file:
        file.write("# edited\n")
    before = read_tree()
    with pytest.raises(InputError, match=f"{name} was modified"):
        overwrite_fit()
    assert read_tree() == before


def test_overwrite_rejects_another_programs_run_json():
    Path("out/run.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="is not a fit"):
        overwrite_fit()


def test_a_failed_rename_restores_the_earlier_fit(monkeypatch):
    def rename_or_fail(source, target):
        if source.name == "posterior.nc" and source.parent.name.startswith(".out"):
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    before, rename = read_tree("out"), Path.rename
    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(StangenError, match="The new fit is in"):
        overwrite_fit()
    assert read_tree("out") == before


def test_a_study_overwrites_only_the_fits_files():
    Path("fits").mkdir()
    Path("out").rename("fits/means")
    shutil.copy("means.csv", "fits/means/my.csv")
    study = stangen.fit_variants(SPEC, data="fits/means/my.csv", overwrite=True, seed=2, **SETTINGS)
    assert study.fits["means"].run["seed"] == 2
    assert Path("fits/means/my.csv").read_bytes() == Path("means.csv").read_bytes()
    assert not Path("fits/means/report.html").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"), [("spec.yaml", "0.5", "5"), ("data.csv", "s1,", "s99,")]
)
def test_a_fit_with_an_edited_spec_or_data_predicts_nothing(name, old, new):
    path = Path("out", name)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"{name} was modified after the fit"):
        stangen.predict("out")


def test_a_fit_opens_after_line_ending_conversion():
    for path in (Path("out/spec.yaml"), Path("out/data.csv")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(stangen.open_fit("out").records.subject_ids) == 18


WRITERS = {
    "simulated.csv": lambda path: stangen.simulate("means.yaml", path),
    "typical.csv": lambda path: stangen.simulate("means.yaml", path, typical=True),
    "predicted.csv": lambda path: stangen.predict("out", path),
    "page.html": lambda path: stangen.report("out", path),
    "compared.csv": lambda path: stangen.compare("out", path, loo=False),
    "compared.md": lambda path: stangen.compare("out", path, loo=False),
    "forest.png": lambda _: stangen.compare("out", loo=False, plots="."),
    "means.stan": lambda _: stangen.render("means.yaml", "."),
    "means.init.json": lambda _: stangen.render("means.yaml", ".", with_data=True),
    "pheno.yaml": lambda path: stangen.import_nonmem(find_control_stream(), path, overwrite=True),
}


def find_control_stream():
    import pharmpy

    return next(Path(pharmpy.__file__).parent.rglob("pheno.mod"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_output_but_not_a_user_file(name):
    path = Path(name)
    path.write_text("ID,TIME,DV\n1,0,2\n")
    before = read_tree()
    with pytest.raises(InputError, match="is not an output of stangen"):
        WRITERS[name](path)
    assert read_tree() == before
    path.unlink()
    WRITERS[name](path)
    first_inode = path.stat().st_ino
    WRITERS[name](path)
    assert path.stat().st_ino != first_inode


@pytest.mark.parametrize("name", ["ranks.csv", "ecdf.png"])
def test_calibrate_rejects_a_user_file_before_it_fits(name):
    Path(name).write_text("ID,RANK\n1,2\n")
    with pytest.raises(InputError, match="is not an output of stangen"):
        stangen.calibrate("means.yaml", ".")


def test_calibration_outputs_are_recognized():
    from matplotlib.figure import Figure

    write_table("ranks.csv", pd.DataFrame({"CL": [0.25, 3e-05] * 5}))
    Path("ecdf.png").write_bytes(style.render_png(Figure()))
    assert is_generated_file(Path("ranks.csv"))
    assert is_generated_file(Path("ecdf.png"))


def test_every_golden_program_is_recognized():
    programs = list((ROOT_DIRECTORY / "generated").rglob("*.stan"))
    assert programs
    assert all(map(is_generated_file, programs))


def test_no_command_writes_over_a_saved_fit():
    Path("model.yaml").write_text(json.dumps(SPEC | {"name": "model"}))
    with pytest.raises(InputError, match="part of a saved fit"):
        stangen.render("model.yaml", "out")
    with pytest.raises(InputError, match="part of a saved fit"):
        stangen.simulate("means.yaml", "out/data.csv")
