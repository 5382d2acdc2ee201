"""Evaluates a binary's log density or generated quantities at given parameter values.

The binary is called directly. cmdstanpy's `log_prob` starts a process for each draw and discards
the rejection message, and its `generate_quantities` accepts only the output of an earlier fit.
"""

from collections import Counter
from pathlib import Path

import numpy as np

from stangen.arrays import Floats
from stangen.runtime.cmdstan.build import read_parameter_names
from stangen.runtime.cmdstan.files import (
    DrawTable,
    create_temporary_directory,
    read_stan_csv,
    write_draws,
    write_json,
)
from stangen.runtime.cmdstan.messages import make_process_error, parse_rejections
from stangen.runtime.cmdstan.tasks import run_commands
from stangen.runtime.draws import Draws, StanData, count_draws, index_draws

_UNREPORTED_REASON = "a draw was rejected (CmdStan prints the reason from version 2.34.1)"


def compute_log_density(binary: Path, data: StanData, parameters: Draws) -> tuple[Floats, Floats]:
    """Return each draw's log density up to a constant, and its unconstrained gradient.

    A draw that the program rejects gets -inf and NaN.
    """
    return compute_log_density_with_rejections(binary, data, parameters)[:2]


def compute_log_density_with_rejections(
    binary: Path, data: StanData, parameters: Draws
) -> tuple[Floats, Floats, Counter[str]]:
    rows: list[Floats] = []
    reasons: Counter[str] = Counter()
    with create_temporary_directory() as directory:
        input_path, output_path = directory / "parameters.csv", directory / "output.csv"
        method = ["log_prob", f"constrained_params={input_path}", "jacobian=1"]
        write_json(directory / "data.json", data)
        while len(rows) < count_draws(parameters):  # the binary stops at a rejected draw
            remaining = index_draws(parameters, slice(len(rows), None))
            write_draws(input_path, remaining, read_parameter_names(binary))
            output_path.write_bytes(b"")
            [result] = run_commands([_build_command(binary, method, output_path)], directory)
            # CmdStan writes the header and then evaluates the draws, so an error status after
            # the header is a rejection. Before 2.34.1 it prints no message for one.
            was_rejected = result.returncode > 0 and b"\nlp__," in output_path.read_bytes()
            if result.returncode and not was_rejected:
                raise make_process_error("The program", result.returncode, result.stdout)
            table = read_stan_csv(output_path)
            rows += list(table.values)
            if was_rejected:
                reasons += parse_rejections(result.stdout) or Counter([_UNREPORTED_REASON])
                rows.append(np.r_[-np.inf, np.full(len(table.columns) - 1, np.nan)])
            elif len(rows) < count_draws(parameters):
                raise make_process_error("The program", result.returncode, result.stdout)
    values = np.array(rows)
    return values[:, 0], values[:, 1:], reasons


def generate_quantities(
    binary: Path, data: StanData, parameters: Draws, *, seed: int = 0, cores: int = 1
) -> tuple[dict[str, Floats], Counter[str]]:
    """Return `parameters` with their generated quantities (NaN if rejected), and the rejections."""
    count = count_draws(parameters)
    # The chunks do not depend on `cores`, so neither do the random numbers.
    chunks = np.array_split(np.arange(count), min(-(-count // 100), 8))
    seeds = np.random.default_rng(seed).integers(2**31, size=len(chunks))
    with create_temporary_directory() as directory:
        write_json(directory / "data.json", data)
        commands = []
        for index, chunk in enumerate(chunks):
            method = ["sample", "algorithm=fixed_param", "num_samples=1"]
            if any(np.size(values) for values in parameters.values()):
                path = directory / f"parameters{index}.csv"
                write_draws(path, index_draws(parameters, chunk), read_parameter_names(binary))
                method = ["generate_quantities", f"fitted_params={path}"]
            method += ["random", f"seed={seeds[index]}"]
            commands.append(_build_command(binary, method, directory / f"output{index}.csv"))
        results = run_commands(commands, directory, cores)
        tables = []
        for index, (chunk, result) in enumerate(zip(chunks, results, strict=True)):
            if result.returncode == 0:
                tables.append(read_stan_csv(directory / f"output{index}.csv"))
            if result.returncode or len(tables[-1].values) != len(chunk):
                raise make_process_error("The program", result.returncode, result.stdout)
    combined = DrawTable(tables[0].columns, np.concatenate([table.values for table in tables]))
    rejections = parse_rejections("".join(result.stdout for result in results))
    return dict(parameters) | combined.to_variables(), rejections


def _build_command(binary: Path, method: list[str], output_path: Path) -> list[str]:
    data = ["data", f"file={output_path.with_name('data.json')}"]
    return [str(binary), *method, *data, "output", "sig_figs=17", f"file={output_path}"]
