"""Runs NUTS through cmdstanpy, with one process per chain."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event, Thread

import numpy as np
from cmdstanpy import CmdStanModel

from stangen.errors import StangenError
from stangen.runtime.cmdstan.files import create_temporary_directory, read_stan_csv, write_json
from stangen.runtime.cmdstan.messages import make_process_error, parse_rejections
from stangen.runtime.cmdstan.tasks import run_tasks
from stangen.runtime.draws import Draws, StanData, index_draws
from stangen.runtime.interface import ChainResult, NutsRun, NutsTuning, UnconstrainedDraws

_PROGRESS_INTERVAL_SECONDS = 0.25
_CONSOLE_FILE_PATTERN = "*-stdout.txt"


class _SingleChainModel(CmdStanModel):
    def exe_info(self) -> dict[str, str]:
        """Skip the process that `sample` starts for this: 10 ms, and unused with one chain."""
        return {}


def sample_chains(
    binary: Path,
    data: StanData,
    inits: Draws,
    tunings: Sequence[NutsTuning],
    run: NutsRun,
    *,
    threads: int = 1,
    cores: int = 1,
    on_progress: Callable[[int], None] | None = None,
) -> list[ChainResult]:
    """Each chain is a separate call of cmdstanpy, so that the first failure stops the others."""
    with create_temporary_directory() as directory, _suppress_cmdstanpy_log():
        model = _SingleChainModel(exe_file=binary)
        write_json(directory / "data.json", data)
        metric_paths: dict[int, Path] = {}  # chains that share a metric share its file
        tasks = []
        for index, tuning in enumerate(tunings):
            (chain_directory := directory / f"chain{index + 1}").mkdir()
            write_json(chain_directory / "init.json", index_draws(inits, index))
            if (key := id(tuning.inverse_metric)) not in metric_paths:
                metric_paths[key] = chain_directory / "metric.json"
                write_json(metric_paths[key], {"inv_metric": tuning.inverse_metric})
            paths = chain_directory, metric_paths[key]
            tasks.append(partial(_sample_chain, model, index + 1, *paths, tuning, run, threads))
        with _report_progress(directory, on_progress):
            return run_tasks(tasks, directory, cores // threads)


def _sample_chain(
    model: CmdStanModel,
    chain_id: int,
    directory: Path,
    metric_path: Path,
    tuning: NutsTuning,
    run: NutsRun,
    threads: int,
) -> ChainResult:
    def read_console_output() -> str:
        paths = directory.glob(_CONSOLE_FILE_PATTERN)
        return "".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)

    is_warmup = run.adapt_delta is not None
    try:
        fit = model.sample(
            data=str(directory.parent / "data.json"),
            chains=1,
            chain_ids=[chain_id],
            # cmdstanpy passes it through os.environ, so a concurrent job may override it.
            threads_per_chain=threads,
            seed=run.seed,
            inits=str(directory / "init.json"),
            iter_warmup=run.iterations if is_warmup else 0,
            # cmdstanpy fails on a saved warm-up that has fewer than 2 draws after it.
            iter_sampling=2 if is_warmup else run.iterations,
            save_warmup=is_warmup,
            adapt_engaged=is_warmup,
            adapt_delta=run.adapt_delta,
            max_treedepth=run.max_depth,
            metric="diag_e" if tuning.inverse_metric.ndim == 1 else "dense_e",
            inv_metric=str(metric_path),
            step_size=float(tuning.step_size),
            save_latent_dynamics=run.saves_gradients,
            output_dir=directory,
            sig_figs=17,
            show_progress=False,
        )
    except (RuntimeError, ValueError, OSError) as error:  # ValueError: a CSV file is truncated
        if not any(directory.glob(_CONSOLE_FILE_PATTERN)):
            raise StangenError(f"cmdstanpy could not start chain {chain_id}: {error}") from error
        # cmdstanpy gives the exit status only in its message, and -1 if it failed to write a file.
        match = re.search(r"retcodes=\[(-?\d+)", str(error))
        return_code = int(match[1]) if match and match[1] != "-1" else 0
        raise make_process_error(f"Chain {chain_id}", return_code, read_console_output()) from error

    draws = read_stan_csv(Path(fit.runset.csv_files[0])).to_variables()
    unconstrained = None
    if run.saves_gradients:
        table = read_stan_csv(Path(fit.runset.diagnostic_files[0]))
        if len(table.values) < run.iterations:
            raise make_process_error(f"Chain {chain_id}", 0, "")
        # After the sampler's columns come position, momentum and the potential's gradient.
        size = len(tuning.inverse_metric)
        positions, gradients = table.values[:, -3 * size : -2 * size], -table.values[:, -size:]
        unconstrained = UnconstrainedDraws(positions, gradients)
    if is_warmup:
        assert fit.step_size is not None and fit.inv_metric is not None
        tuning = NutsTuning(float(fit.step_size[0]), np.ravel(fit.inv_metric))
    rejections = parse_rejections(read_console_output())
    return ChainResult(draws, tuning, int(draws["n_leapfrog__"].sum()), rejections, unconstrained)


@contextmanager
def _suppress_cmdstanpy_log() -> Iterator[None]:
    """`cmdstanpy.disable_logging` restores the wrong state if concurrent calls overlap."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("cmdstanpy")
    logger.addFilter(reject_record)
    try:
        yield
    finally:
        logger.removeFilter(reject_record)


@contextmanager
def _report_progress(directory: Path, on_progress: Callable[[int], None] | None) -> Iterator[None]:
    """Count the rows of the chains' CSV files, because cmdstanpy has no progress callback."""
    is_finished = Event()

    def poll_row_count() -> None:
        offsets: dict[Path, int] = {}
        row_count, is_last_poll = 0, False
        while on_progress and not is_last_poll:
            is_last_poll = is_finished.wait(_PROGRESS_INTERVAL_SECONDS)
            for path in directory.glob("chain*/*.csv"):
                if "diagnostic" in path.name:
                    continue
                with path.open("rb") as file:
                    file.seek(offsets.get(path, 0))
                    for line in file:
                        if line.endswith(b"\n"):
                            offsets[path] = file.tell()
                            row_count += not line.startswith((b"#", b"lp__", b"\n"))
            on_progress(row_count)

    thread = Thread(target=poll_row_count, daemon=True)  # an interrupt may precede the `try`
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
