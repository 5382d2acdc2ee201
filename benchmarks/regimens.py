"""CPU seconds of `regimens` and `compare`, against an earlier checkout, in one run.

git worktree add ../baseline 544c88f
python -m benchmarks.regimens ../baseline
"""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks import ROOT
from benchmarks.runs import MEGABYTE, build_command, get_temporary_path, measure_peak_memory
from scripts.simulate_example_data import format_csv, simulate_dataset

DRAW_COUNT, SUBJECT_COUNT, BASELINE_SUBJECT_COUNT, TRIAL_SIZE = 500, 1000, 50, 2000
# Each has its own timing, so that none shares another's simulation.
REGIMENS = {
    "per_kg": {"amount": "0.66 * WT", "interval": 168, "doses": "steady_state"},
    "banded": {"amount": "8 if WT < 15 else 14", "interval": 168, "doses": 12},
    "split": {"amount": 6, "interval": 84, "doses": 24},
}


def measure_command(checkout, *arguments):
    """Return the CPU seconds and the peak memory of a command and its workers."""

    def get_child_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    os.environ["PYTHONPATH"], start = str(checkout), get_child_seconds()
    python, *command = build_command(*arguments, "--runtime", "stanli")
    # -P keeps the working directory's package from shadowing the checkout's.
    peak = measure_peak_memory([python, "-P", *command], poll_seconds=0.5)
    return get_child_seconds() - start, peak / MEGABYTE


def fit_briefly(checkout, name, *arguments):
    """Fit with the earlier checkout, whose fits both can read. Convergence does not matter."""
    directory, spec = get_temporary_path(name), checkout / "examples" / f"{name}.yaml"
    settings = ["--chains", 2, "--draws", 250, "--seed", 1, "--runtime", "stanli", "-o", directory]
    command = build_command("fit", spec, *arguments, *settings)
    subprocess.run(command, cwd=checkout, stdout=sys.stderr, check=False)
    return directory


def measure_baseline_exposure(checkout, fit, subject_count):
    """`predict` on the same regimens as dose records, with a subject for each child and regimen."""
    weight = np.linspace(10, 26, subject_count)
    parts = [
        {"AMT": 0.66 * weight, "II": 168, "ADDL": 0, "SS": 1},
        {"AMT": np.where(weight < 15, 8, 14), "II": 168, "ADDL": 11, "SS": 0},
        {"AMT": 6, "II": 84, "ADDL": 23, "SS": 0},
    ]
    table = pd.concat([pd.DataFrame({"WT": weight, **part}) for part in parts], ignore_index=True)
    path = get_temporary_path("children.csv")
    table.assign(ID=table.index + 1001, TIME=0, CMT=1, ADAT=0).to_csv(path, index=False)
    options = ["--dose", -1, "--draws", DRAW_COUNT, "-o", get_temporary_path("exposure.csv")]
    return measure_command(checkout, "predict", fit, "--data", path, *options)


def measure_regimens(fit, subject_count):
    design = {
        "population": {"size": subject_count, "set": {"ADAT": 0}},
        "regimens": REGIMENS,
        "groups": {"WT": [10, 15, 25, 40]},
        "targets": ["Ctrough > 2 and Cmax < 900"],
    }
    (path := get_temporary_path("regimens.yaml")).write_text(json.dumps(design))
    options = ["--draws", DRAW_COUNT, "-o", get_temporary_path("regimens")]
    return measure_command(ROOT, "regimens", fit, path, *options)


def print_row(label, seconds, megabytes, subject_count=None):
    profile_count = (subject_count or np.nan) * DRAW_COUNT * len(REGIMENS)
    cost = f"{1e6 * seconds / profile_count:.1f}" if subject_count else ""
    click.echo(f"| {label} | {seconds:.1f} | {cost} | {megabytes:,.0f} |")


@click.command()
@click.argument("baseline", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--somatrogon-fit", type=click.Path(exists=True), help="[default: a short new one]")
@click.option("--large-fit", type=click.Path(exists=True), help="Of oral_one, with 2,000 subjects.")
@click.option("--compare/--no-compare", default=True)
def main(baseline, somatrogon_fit, large_fit, compare):
    """Time whole commands, start-up and page included, here and in the checkout BASELINE."""
    fit = somatrogon_fit or fit_briefly(baseline, "somatrogon")
    click.echo("| Command | CPU seconds | us per profile | MB |\n|---|---|---|---|")
    startup_seconds, _ = measure_baseline_exposure(baseline, fit, 1)
    seconds, megabytes = measure_baseline_exposure(baseline, fit, BASELINE_SUBJECT_COUNT + 1)
    label = f"Baseline `predict`, {BASELINE_SUBJECT_COUNT} children, without its start-up"
    print_row(label, seconds - startup_seconds, megabytes, BASELINE_SUBJECT_COUNT)
    for count in (SUBJECT_COUNT, 10 * SUBJECT_COUNT):
        print_row(f"`regimens`, {count:,} children", *measure_regimens(fit, count), count)
    if not compare:
        return
    if large_fit is None:
        data = get_temporary_path("trial.csv")
        data.write_text(format_csv(simulate_dataset("oral_one", TRIAL_SIZE)))
        large_fit = fit_briefly(baseline, "oral_one", "--data", data)
    for label, checkout in (("Baseline `compare`", baseline), ("`compare`", ROOT)):
        print_row(
            f"{label}, {TRIAL_SIZE:,} subjects", *measure_command(checkout, "compare", large_fit)
        )


if __name__ == "__main__":
    main()
