"""The functions that call stanli. They run in a worker process, which keeps the loaded models."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import stanio

from stangen.arrays import Floats
from stangen.errors import StangenError, UnsupportedProgramError
from stangen.runtime.draws import Draws, count_draws, index_draws
from stangen.runtime.interface import (
    ChainResult,
    LogDensity,
    NutsRun,
    NutsTuning,
    UnconstrainedDraws,
)
from stangen.runtime.stanli.positions import Unconstrainer

type ProgressCallback = Callable[[int], None]

# A model's memory grows with its data, so the cache is limited by both count and data size.
MAX_CACHED_MODELS = 4
MAX_CACHED_DATA_LENGTH = 1_000_000  # characters of JSON
# Load errors that CmdStan would raise too.
_INVALID_DATA_PATTERN = "MIR check: .* but must be|unknown data variable|mismatch in dimension"
_REPLAYED_TRAJECTORY_COUNT = 10
_MAX_ENERGY_ERROR = 1000  # Stan's threshold for a divergence


@dataclass(frozen=True)
class ModelSource:
    mir: str  # stanc's intermediate representation of the program
    data_json: str
    threads: int


_models: dict[tuple[ModelSource, bool], Any] = {}  # least recently used first


def translate_program(code: str) -> str:
    """Return the MIR of a Stan program."""
    import stanli

    try:
        return str(stanli.stan_to_mir(code))
    except RuntimeError as error:
        raise StangenError(f"stanc rejects the program:\n{error}") from None


def count_parallel_sums(source: ModelSource) -> int:
    return int(_load_model(source).reduce_sum_count)


def compute_log_density(source: ModelSource, parameters: Draws) -> LogDensity:
    return _evaluate_draws(source, parameters)[1]


def sample_chain(
    source: ModelSource,
    init: Draws,
    tuning: NutsTuning,
    run: NutsRun,
    seed: int,
    on_progress: ProgressCallback,
) -> ChainResult:
    model, is_warmup = _load_model(source), run.adapt_delta is not None
    try:
        with redirect_stdout(_ProgressParser(on_progress)):
            fit = model.sample(
                chains=1,
                seed=seed,
                warmup=run.iterations if is_warmup else 0,
                samples=0 if is_warmup else run.iterations,
                save_warmup=is_warmup,
                adapt_engaged=is_warmup,
                delta=run.adapt_delta or 0.8,
                max_depth=run.max_depth,
                inits=model.unconstrain(_select_parameters(model, init)),
                metric="diag_e" if tuning.inverse_metric.ndim == 1 else "dense_e",
                inv_metric=tuning.inverse_metric,
                step_size=tuning.step_size,
                threads_per_chain=source.threads,
                refresh=max(10, run.iterations // 50),
            )
    except (RuntimeError, ValueError) as error:
        reasons = compute_log_density(source, index_draws(init, None)).rejections
        details = "\n  ".join([*reasons, str(error)])
        raise StangenError(f"A chain stopped. Stan said:\n  {details}") from None
    import stanli

    draws = {name: fit[name] for name in [*stanli.SAMPLER_COLUMNS, *fit.variables]}
    gradient_count, unconstrained = int(draws["n_leapfrog__"].sum()), None
    rejections: Counter[str] = Counter()
    if is_warmup:
        tuning = NutsTuning(float(fit.step_size[0]), fit.inv_metric[0])
    elif run.saves_gradients:  # stanli's sampler returns neither positions nor gradients
        positions, density = _evaluate_draws(source, draws)
        unconstrained = UnconstrainedDraws(positions, density.gradients)
        gradient_count += run.iterations
    elif (is_divergent := draws["divergent__"] > 0).any():
        rejections = _replay_divergences(source, index_draws(draws, is_divergent), tuning, seed)
    return ChainResult(draws, tuning, gradient_count, rejections, unconstrained)


def generate_quantities(
    source: ModelSource, parameters: Draws, seed: int
) -> tuple[dict[str, Floats], Counter[str]]:
    model = _load_model(source, is_bridgestan=True)
    parameter_names, names = model.param_names(), model.param_names(include_gq=True)
    count, rng = count_draws(parameters), model.new_rng(seed)
    columns = [
        np.reshape(parameters[name], (count, -1), order="F")
        for name in _list_variables(parameter_names)
    ]
    rows = np.ascontiguousarray(np.hstack([np.empty((count, 0)), *columns]))
    values = np.full((count, len(names)), np.nan)
    rejections: Counter[str] = Counter()
    unconstrainer = Unconstrainer(model, hash(source.mir))
    for row, output in zip(rows, values, strict=True):
        try:
            position = unconstrainer.unconstrain_draw(row)
            model.param_constrain(position, include_gq=True, out=output, rng=rng)
        except RuntimeError as error:
            rejections[str(error).strip()] += 1
    start = len(parameter_names)
    if len(names) == start:
        return {}, rejections
    variables = stanio.parse_header(",".join(names[start:]))
    return stanio.stan_variables(variables, values[:, start:]), rejections


def _load_model(source: ModelSource, *, is_bridgestan: bool = False) -> Any:
    """Only `stanli.Model` samples; only the BridgeStan model has messages and quantities."""
    import stanli

    key = source, is_bridgestan
    if key not in _models:
        while _models and (
            len(_models) >= MAX_CACHED_MODELS
            or sum(len(cached.data_json) for cached, _ in _models) > MAX_CACHED_DATA_LENGTH
        ):
            del _models[next(iter(_models))]
        arguments = {"mir": source.mir, "data": source.data_json}
        try:
            with (
                redirect_stdout(io.StringIO()) as output,
                warnings.catch_warnings(record=True) as caught,
            ):
                warnings.simplefilter("always")
                if is_bridgestan:
                    model = stanli.bridgestan_model(**arguments)
                else:
                    model = stanli.Model(**arguments, threads_per_chain=source.threads)
        except RuntimeError as error:
            if re.search(_INVALID_DATA_PATTERN, str(error)):
                raise StangenError(f"The program rejects its data: {error}") from None
            raise UnsupportedProgramError(f"stanli cannot load the program: {error}") from None
        # stanli only warns if it omits the transformed parameters and generated quantities.
        for message in [output.getvalue(), *(str(warning.message) for warning in caught)]:
            if "failed at every probe point" in message:
                raise UnsupportedProgramError(message)
        _models[key] = model
    _models[key] = _models.pop(key)
    return _models[key]


def _list_variables(column_names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("[")[0].partition(".")[0] for name in column_names))


def _select_parameters(model: Any, draws: Draws) -> Draws:
    return {name: draws[name] for name in _list_variables(model.constrained_names)}


def _evaluate_draws(source: ModelSource, draws: Draws) -> tuple[Floats, LogDensity]:
    """Return the unconstrained positions of `draws`, and the log density at them."""
    model, count = _load_model(source), count_draws(draws)
    parameters = _select_parameters(model, draws)
    positions, gradients = np.full((2, count, model.n_unconstrained), np.nan)
    values = np.full(count, -np.inf)
    rejections: Counter[str] = Counter()
    for index in range(count):
        try:
            positions[index] = model.unconstrain(index_draws(parameters, index))
            values[index], gradients[index] = model.log_prob_grad(positions[index])
        except ValueError as error:  # a value violates its parameter's constraint
            rejections[str(error)] += 1
        except RuntimeError:
            rejections[_read_rejection(source, positions[index])] += 1
    return positions, LogDensity(values, gradients, rejections)


def _read_rejection(source: ModelSource, position: Floats) -> str:
    try:
        _load_model(source, is_bridgestan=True).log_density_gradient(position)
    except RuntimeError as error:
        return str(error).strip()
    return "the log density is undefined"


def _replay_divergences(
    source: ModelSource, draws: Draws, tuning: NutsTuning, seed: int
) -> Counter[str]:
    """Return the rejections on new leapfrog trajectories from the divergent `draws`.

    stanli's sampler reports a rejected proposal as a divergence, and discards its message.
    """
    model, rng = _load_model(source), np.random.default_rng(seed)
    metric, step_size = tuning.inverse_metric, tuning.step_size
    factor = np.sqrt(metric) if metric.ndim == 1 else np.linalg.cholesky(metric)
    multiply = np.multiply if metric.ndim == 1 else np.matmul
    draws = index_draws(draws, np.arange(_REPLAYED_TRAJECTORY_COUNT) % count_draws(draws))
    positions, density = _evaluate_draws(source, draws)
    rejections: Counter[str] = Counter()
    for index in np.flatnonzero(np.isfinite(density.values)):
        position, gradient = positions[index], density.gradients[index]
        momentum = rng.standard_normal(len(position))  # whitened by `factor`
        initial_energy = momentum @ momentum / 2 - density.values[index]
        for _ in range(int(draws["n_leapfrog__"][index]) + 4):
            momentum += step_size / 2 * multiply(factor.T, gradient)
            position = position + step_size * multiply(factor, momentum)
            try:
                value, gradient = model.log_prob_grad(position)
            except RuntimeError:
                rejections[_read_rejection(source, position)] += 1
                break
            momentum += step_size / 2 * multiply(factor.T, gradient)
            if not momentum @ momentum / 2 - value - initial_energy < _MAX_ENERGY_ERROR:
                break
    return rejections


class _ProgressParser(io.StringIO):
    """Reads the iteration count from the lines that stanli prints."""

    def __init__(self, on_progress: ProgressCallback) -> None:
        super().__init__()
        self.on_progress = on_progress

    def write(self, text: str) -> int:
        if match := re.search(r"Iteration: +(\d+)", text):
            self.on_progress(int(match[1]))
        return len(text)
