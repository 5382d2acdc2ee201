"""Saves every run of NUTS, so that a fit can be resumed by repeating it.

Sampling is a function of its seed. A resumed fit takes the same steps, and reads each finished
run in place of sampling it, so no other state has to be saved.
"""

import io
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from zipfile import BadZipFile

import numpy as np

from stangen.arrays import Floats
from stangen.runtime.draws import Draws
from stangen.runtime.interface import ChainResult, NutsRun, NutsTuning, UnconstrainedDraws

_START_TOLERANCE = 1e-6  # another CPU rounds the warm-up's linear algebra differently


class RunStore(Protocol):
    def read_run(self, name: str) -> bytes | None: ...

    def write_run(self, name: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class SavedRun:
    chains: list[ChainResult]
    seconds: float


def save_run(
    store: RunStore, inits: Draws, tunings: Sequence[NutsTuning], run: NutsRun, result: SavedRun
) -> None:
    chains, arrays = result.chains, {"start": _flatten_start(inits, tunings)}
    # One array for each chain, because an archive costs time for each of its members.
    for index, chain in enumerate(chains):
        values = dict(chain.draws)
        if chain.unconstrained:
            values |= {f".{name}": array for name, array in vars(chain.unconstrained).items()}
        arrays[f"values_{index}"] = np.concatenate([np.ravel(array) for array in values.values()])
        if run.adapt_delta is not None:
            arrays[f"metric_{index}"] = chain.tuning.inverse_metric
    header = {
        "seconds": result.seconds,
        "shapes": {name: np.shape(array) for name, array in values.items()},
        "chains": [(c.tuning.step_size, c.gradient_count, dict(c.rejections)) for c in chains],
    }
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, header=json.dumps(header), **arrays)
    store.write_run(_get_run_name(run), buffer.getvalue())


def load_run(
    store: RunStore, inits: Draws, tunings: Sequence[NutsTuning], run: NutsRun
) -> SavedRun | None:
    """Return None unless `store` has this run, undamaged and from the same start."""
    if (content := store.read_run(_get_run_name(run))) is None:
        return None
    try:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
    except (BadZipFile, EOFError, ValueError):
        return None
    start = _flatten_start(inits, tunings)
    if start.shape != arrays["start"].shape or not np.allclose(
        start, arrays["start"], _START_TOLERANCE, _START_TOLERANCE, equal_nan=True
    ):
        return None
    header, chains = json.loads(arrays["header"].item()), []
    shapes = header["shapes"]
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    for index, (step_size, gradient_count, rejections) in enumerate(header["chains"]):
        parts = zip(shapes, np.split(arrays[f"values_{index}"], ends[:-1]), strict=True)
        draws = {name: part.reshape(shapes[name]) for name, part in parts}
        points = None
        if ".positions" in draws:
            points = UnconstrainedDraws(draws.pop(".positions"), draws.pop(".gradients"))
        tuning = NutsTuning(step_size, arrays.get(f"metric_{index}", tunings[index].inverse_metric))
        chains.append(ChainResult(draws, tuning, gradient_count, Counter(rejections), points))
    return SavedRun(chains, header["seconds"])


def _get_run_name(run: NutsRun) -> str:
    return f"{run.seed}-{run.iterations}.npz"


def _flatten_start(inits: Draws, tunings: Sequence[NutsTuning]) -> Floats:
    step_sizes = np.log([tuning.step_size for tuning in tunings])
    return np.concatenate([step_sizes, *(np.ravel(inits[name]) for name in sorted(inits))])
