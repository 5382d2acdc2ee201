"""Whether the Monte Carlo error of each reported SD and outer quantile is small enough."""

import numpy as np
import pandas as pd

from stangen.model.joint_prior import BORROWED_WEIGHT

MAX_RELATIVE_MCSE = 0.05  # of an SD, and of a quantile relative to the 90% interval's width
MAX_DRAWS_FACTOR = 4  # times the draws at which R-hat and ESS passed: an SD may be infinite
_MAX_PARETO_K = 0.49  # from 0.5 the variance is infinite


def compute_shortfalls(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the factor on the draws that each quantity needs for each criterion."""
    summary = summary.drop(BORROWED_WEIGHT, errors="ignore")  # only its mean is an estimate
    quantile_mcse = summary[["mcse_q5", "mcse_q95"]].max(axis=1)
    width = (summary["q95"] - summary["q5"]).where(lambda values: values > 0)
    # Below this ESS, a mean of squares is too far from normal for its MCSE to hold (Vehtari et al.
    # 2024). The tail of the squares has twice the shape.
    min_ess = 10 ** (1 / (1 - 2 * summary["pareto_k"].clip(0, _MAX_PARETO_K)))
    shortfalls = {
        "sd": (summary["mcse_sd"] / summary["sd"] / MAX_RELATIVE_MCSE) ** 2,
        "quantile": (quantile_mcse / width / MAX_RELATIVE_MCSE) ** 2,
        "tail": min_ess / summary["ess_tail"],
    }
    return pd.DataFrame(shortfalls).fillna(0)


def describe_imprecise_estimates(summary: pd.DataFrame) -> list[str]:
    shortfalls, findings = compute_shortfalls(summary), []
    ranked = shortfalls.max(axis=1).sort_values(ascending=False)
    for name in ranked.index[ranked > 1]:
        sd, quantile, tail = shortfalls.loc[name]
        sd_error, quantile_error = MAX_RELATIVE_MCSE * np.sqrt([sd, quantile])
        causes = [
            f"MCSE {sd_error:.1%} of its SD" * (sd > 1),
            f"MCSE of q5 or q95 {quantile_error:.1%} of their distance" * (quantile > 1),
            f"Pareto k {summary['pareto_k'][name]:.2f}, so its SD may be larger" * (tail > 1),
        ]
        findings.append(f"{name} ({'; '.join(filter(None, causes))})")
    if not findings:
        return []
    remainder = f" and {len(findings) - 4} more" * (len(findings) > 4)
    return [
        f"The spread of some estimates is imprecise: {', '.join(findings[:4])}{remainder}. A long "
        "tail is the usual cause: prefer the quantiles to the SD, and tighten the prior or draw "
        "more with --resume --draws."
    ]
