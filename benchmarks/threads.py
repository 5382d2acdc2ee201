"""Wall time per gradient on one and two threads: `python -m benchmarks.threads`.

It needs two idle cores. With --compile it only builds its programs.
"""

import time
from statistics import median

import click

from benchmarks import ROOT
from benchmarks.cases import replicate_subjects
from benchmarks.runs import time_gradient
from stangen.cli import add_runtime_option
from stangen.commands.inputs import select_runtime
from stangen.dataset.reader import read_records
from stangen.inference.posterior import CompiledPosterior
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.densities import draw_test_points

REPEATS = 3
SECONDS = 1.5
CASES = {
    "michaelis_menten by rk45": ("michaelis_menten", ["solver.method=rk45"], None),
    "somatrogon, 2,000 subjects": ("somatrogon", [], 2000),
    "somatrogon, 300 subjects": ("somatrogon", [], 300),
}
THREAD_COUNTS = {"serial": None, "1 thread": 1, "2 threads": 2}


def build_posterior(name, settings, subjects, threads, runtime):
    overrides = [*settings, f"threading={str(bool(threads)).lower()}"]
    model = lower_spec(load_spec(ROOT / "examples" / f"{name}.yaml", overrides=overrides))
    model = select_runtime(model, runtime)
    records = read_records(model)
    if subjects:
        records = read_records(model, replicate_subjects(records.table, subjects))
    return CompiledPosterior.from_model(model, records, threads=threads or 1)


def time_posterior_gradient(posterior):
    values = draw_test_points(posterior.model, posterior.records, 1)
    program = posterior.cover_delays(*values).sampling_program
    point = posterior.to_stan_parameters(*values)
    return time_gradient(program, point, SECONDS, time.perf_counter, posterior.threads)


@click.command()
@add_runtime_option
@click.option("--compile", "compiles_only", is_flag=True, help="Only build the programs.")
def main(runtime, compiles_only):
    posteriors = {
        case: {
            label: build_posterior(*arguments, threads, runtime)
            for label, threads in THREAD_COUNTS.items()
        }
        for case, arguments in CASES.items()
    }
    if compiles_only:
        return
    print(
        "| Milliseconds per gradient |",
        " | ".join(THREAD_COUNTS),
        "| over serial | over 1 thread |",
    )
    print("|---" * 6 + "|")
    for case, by_threading in posteriors.items():
        rounds = [
            [time_posterior_gradient(posterior) for posterior in by_threading.values()]
            for _ in range(REPEATS)
        ]
        serial, one_thread, two_threads = (
            1000 * median(times) for times in zip(*rounds, strict=True)
        )
        runtimes = "/".join(posterior.executable.runtime for posterior in by_threading.values())
        click.echo(
            f"| {case} ({runtimes}) | {serial:.2f} | {one_thread:.2f} | {two_threads:.2f} "
            f"| {serial / two_threads:.2f}x | {one_thread / two_threads:.2f}x |"
        )


if __name__ == "__main__":
    main()
