"""Draws each subject's class after a fit that summed it out, and checks the classes' labels."""

import itertools
from collections.abc import Iterator

import numpy as np

from stangen.dataset.records import Records
from stangen.inference.evaluation import compute_outputs
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.summary import DrawsByChain
from stangen.model.evaluate import evaluate_expression
from stangen.model.mixture import (
    compute_class_probabilities,
    iter_differences,
    list_class_expressions,
)
from stangen.model.model import Model
from stangen.model.population import evaluate_population
from stangen.model.tree import Ref, make_call
from stangen.runtime.draws import Draws

MIN_ORDERED_FRACTION = 0.99


def draw_classes(
    posterior: CompiledPosterior, population: Draws, effects: Draws, rng: np.random.Generator
) -> Draws:
    """Return the effects in each subject's drawn class, and the effect that encodes that class."""
    from scipy.special import ndtri

    model, records = posterior.model, posterior.records
    mixture = model.mixture
    assert mixture is not None and mixture.shifts is not None
    draw_count = len(next(iter({**population, **effects}.values())))
    shape = draw_count, records.subject_count, len(mixture.labels)
    prior = np.broadcast_to(compute_class_probabilities(model, population)[..., None, :], shape)
    probabilities, is_shifted = prior, np.zeros(records.subject_count, dtype=bool)
    if not posterior.prior_only:
        outputs, _ = compute_outputs(posterior, population, effects, output="subjects")
        probabilities = outputs["class_probability"]
        is_shifted = np.isin(np.arange(records.subject_count), records.subject[records.observed])
    index = (rng.random((*shape[:2], 1)) > probabilities.cumsum(axis=-1)[..., :-1]).sum(axis=-1)

    def select_class(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.broadcast_to(values, shape), index[..., None], -1)[..., 0]

    # The margin keeps rounding from moving a subject into the next class.
    uniform = prior.cumsum(axis=-1) - prior * rng.uniform(1e-6, 1 - 1e-6, (*shape[:2], 1))
    result = {**effects, mixture.name: ndtri(select_class(uniform))}
    for name, shifts in mixture.shifts.items():
        values = evaluate_population(model, make_call("list", *shifts), population)
        result[name] = effects[name] - is_shifted * select_class(values[..., None, :])
    return result


def find_label_switching(model: Model, records: Records, population: DrawsByChain) -> Iterator[str]:
    """Warn of each pair of classes that no quantity puts in the same order in every draw."""
    assert model.mixture is not None
    labels, row = model.mixture.labels, np.argmax(records.observed)
    exprs = [make_call("list", *list_class_expressions(model, k)) for k in range(len(labels))]
    values = {
        ref: 0.0 if ref.kind == "effect" else 1.0 for ref in model.collect_dependencies(exprs)
    }
    values = {ref: value for ref, value in values.items() if ref.kind != "constant"}
    known = values | {Ref("column", name): cells[row] for name, cells in records.columns.items()}
    known |= {Ref("population", name): draws for name, draws in population.items()}
    for (first, a), (second, b) in itertools.combinations(zip(labels, exprs, strict=True), 2):
        gaps = [
            evaluate_expression(model, make_call("-", *x), known) for x in iter_differences(a, b)
        ]
        fractions = [max(np.mean(gap >= 0), np.mean(gap <= 0)) for gap in gaps if np.any(gap)]
        if fractions and max(fractions) < MIN_ORDERED_FRACTION:
            yield (
                f"The classes {first} and {second} change order in {1 - max(fractions):.0%} of the "
                "draws: their labels switch, or the data do not separate them. So do not rely on "
                "estimates by class. Order the classes with `faster_than`, or with a bound."
            )
