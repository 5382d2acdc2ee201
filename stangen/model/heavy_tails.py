"""Maps standard normal vectors to multivariate Student-t ones and back, by their radius."""

from collections.abc import Mapping

import numpy as np

from stangen.arrays import Floats
from stangen.model.model import EffectBlock, Model
from stangen.model.population import evaluate_population


def convert_tails(
    model: Model,
    block: EffectBlock,
    population: Mapping[str, Floats],
    vectors: Floats,
    *,
    to_normal: bool = False,
) -> Floats:
    """Convert whitened effects, [..., draws, levels, effects]. Normal effects are unchanged."""
    if block.df is None:
        return vectors
    from scipy import special

    df = np.reshape(evaluate_population(model, block.df, population), (-1, 1, 1))
    size, square = len(block.effects), np.maximum((vectors**2).sum(-1, keepdims=True), 1e-300)
    if to_normal:
        converted = special.chdtri(size, special.betainc(df / 2, size / 2, df / (df + square)))
    else:
        converted = df / special.betaincinv(df / 2, size / 2, special.chdtrc(size, square)) - df
    return np.asarray(vectors * np.sqrt(converted / square))
