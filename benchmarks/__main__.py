"""Print each benchmark part as a Markdown table, row by row."""

import inspect
import os
import platform
from dataclasses import replace
from importlib.metadata import version

import click

import stangen
from benchmarks import Options, resources, sampling, scaling, startup, stiff, stopping
from benchmarks.cases import CASES_BY_NAME
from stangen.cli import add_runtime_option
from stangen.runtime.cores import count_available_cores

CASE_NAMES = tuple(dict.fromkeys([*stangen.library(), *CASES_BY_NAME, *stiff.STIFF_MODELS]))
PARTS = {
    "startup": startup.measure_startup,
    "gradient": sampling.measure_gradients,
    "counts": sampling.list_baseline_counts,
    "ess": sampling.measure_ess_rates,
    "stiff": stiff.measure_stiff_fits,
    "compile": startup.measure_compile_times,
    "scaling": scaling.measure_scaling,
    "memory": resources.measure_memory,
    "commands": resources.measure_commands,
    "calibrate": resources.measure_calibration,
    "forms": sampling.compare_parameterizations,
    "stopping": stopping.measure_stopping_rule,
}


def format_cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(part, cases, options):
    click.echo(f"\n## {inspect.getdoc(part)}\n")
    for index, row in enumerate(part(cases, options)):
        if index == 0:
            click.echo(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        click.echo(f"| {' | '.join(map(format_cell, row.values()))} |")


@click.command()
@click.option("-p", "--part", "parts", type=click.Choice(PARTS), multiple=True)
@click.option("-c", "--case", "names", type=click.Choice(CASE_NAMES), multiple=True)
@click.option("-s", "--seed", "seeds", type=click.IntRange(0), multiple=True, default=[1, 2, 3])
@add_runtime_option
@click.option("--outputs", is_flag=True, help="In `startup`, also time `report` and `predict`.")
def main(parts, names, seeds, runtime, outputs):
    """Measure stangen. Each option may be repeated; the default is everything, on seeds 1 to 3.

    `startup` and `stiff` take library models as cases. Baselines always run on CmdStan.
    rich_pk and warfarin_pkpd read external data from the directory STANGEN_REFERENCE_DATA.
    """
    click.echo(
        f"{count_available_cores()} cores ({platform.machine()}), load {os.getloadavg()[0]:.1f}, "
        f"runtime {runtime}, stanli {version('stanli')}, seeds {', '.join(map(str, seeds))}."
    )
    options = Options(seeds, runtime, names or CASE_NAMES, outputs)
    cases = [
        replace(CASES_BY_NAME[name], runtime=runtime)
        for name in names or CASES_BY_NAME
        if name in CASES_BY_NAME
    ]
    if skipped := [case.name for case in cases if case.table is None]:
        click.echo(f"Skipped because STANGEN_REFERENCE_DATA is not set: {', '.join(skipped)}.")
    for part in parts or PARTS:
        print_table(PARTS[part], [case for case in cases if case.table is not None], options)


main()
