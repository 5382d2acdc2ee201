"""Estimates with their convergence statistics."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from stangen.arrays import Floats
from stangen.inference import convergence

type DrawsByChain = Mapping[str, Floats]  # each [chains, draws, ...]

MCSE_COLUMNS = ["mcse_mean", "mcse_sd", "mcse_q5", "mcse_q95"]
_STATISTIC_NAMES = ["rhat", "ess_bulk", "ess_tail", *MCSE_COLUMNS, "pareto_k"]


def summarize_draws(population: DrawsByChain) -> pd.DataFrame:
    """Return one row per name. A constant quantity has no convergence statistics."""
    values = np.stack(list(population.values()))
    pooled = values.reshape(len(values), -1)
    with np.errstate(all="ignore"):
        q5, q50, q95 = np.quantile(pooled, [0.05, 0.5, 0.95], axis=1)
        columns = {"mean": pooled.mean(axis=1), "sd": pooled.std(axis=1, ddof=1)}
        table = pd.DataFrame(columns | {"q5": q5, "q50": q50, "q95": q95}, index=list(population))
        varies = np.isfinite(pooled).all(axis=1) & (np.ptp(pooled, axis=1) > 0)
        rows = [_compute_statistics(draws) for draws in values[varies]]
    statistics = pd.DataFrame(rows, table.index[varies], _STATISTIC_NAMES, float)
    return table.join(statistics).rename_axis("name")


def _compute_statistics(draws: Floats) -> list[float]:
    tail_ess = {level: convergence.compute_quantile_ess(draws, level) for level in (0.05, 0.95)}
    return [
        convergence.compute_rank_rhat(draws),
        convergence.compute_bulk_ess(draws),
        min(tail_ess.values()),
        convergence.compute_mean_mcse(draws),
        convergence.compute_sd_mcse(draws),
        *(convergence.compute_quantile_mcse(draws, *item) for item in tail_ess.items()),
        convergence.compute_pareto_k(draws),
    ]
