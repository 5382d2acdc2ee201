"""Installed outside the checkout, stangen fits, reports and predicts without a compiler."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stangen
from tests.helpers.normal_means import compute_exact_posterior, write_files
from tests.helpers.paths import ROOT_DIRECTORY

PIP = [sys.executable, "-m", "pip", "--quiet"]


def assert_commands_need_no_compiler(script, directory, env=os.environ):
    empty_directory, cache = directory / "empty", directory / "cache"
    empty_directory.mkdir()
    env = {name: value for name, value in env.items() if name not in ("CMDSTAN", "CC", "CXX")}
    env |= {"PATH": str(empty_directory), "STANGEN_CACHE": str(cache)}

    def run_command(*arguments):
        return subprocess.check_output([script, *arguments], cwd=directory, env=env, text=True)

    run_command("init", "somatrogon")
    assert "parameters {" in run_command("render", "somatrogon.yaml", "-o", "-")

    run_command("init", "iv_one")
    run_command("fit", "iv_one.yaml", "-o", "library_fit", "--seed", "1")
    fit = stangen.open_fit(directory / "library_fit")
    assert fit.converged
    assert fit.metadata.runtime == "stanli"
    run_command("report", "library_fit")
    assert "iv_one" in (fit.path / "report.html").read_text(encoding="utf-8")
    run_command("predict", "library_fit", "-o", "predictions.csv", "--draws", "200")
    observed = pd.read_csv(directory / "predictions.csv", na_values=".").query("EVID == 0")
    assert np.mean(observed.DV.between(observed.DV_q5, observed.DV_q95)) > 0.8

    write_files(directory)
    run_command("fit", "means.yaml", "-o", "fit", "--seed", "1")
    assert stangen.verify(directory / "fit", compute_exact_posterior()).passed
    assert not list(cache.glob("*")), "a command installed CmdStan or compiled a program"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_contains_all_files(source, tmp_path):
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, ROOT_DIRECTORY], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT_DIRECTORY.as_uri()}"
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, package], check=True)
    env = os.environ | {"PYTHONPATH": str(site)}
    code = "import stangen.resources as r; print(r.get_resource_directory('templates'), end='')"
    template_directory = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, text=True
    )
    assert Path(template_directory) == site / "stangen/templates"
    assert_commands_need_no_compiler(site / "bin/stangen", tmp_path, env)


@pytest.mark.validation
def test_declared_dependencies_are_sufficient(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", ROOT_DIRECTORY], check=True)
    assert_commands_need_no_compiler(tmp_path / "env/bin/stangen", tmp_path)
