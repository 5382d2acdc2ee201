"""A hierarchical normal model whose posterior is known by quadrature, for the sampler's tests."""

import json

import numpy as np
import pandas as pd
from scipy import stats

SIGMA = 0.5
SPEC = {
    "name": "means",
    "data": "means.csv",
    "constants": {"SIGMA": SIGMA, "SPOIL": 0},
    "parameters": {"MU": {"unit": "mg"}},
    "random_effects": ["MU"],
    "derived": {"twice": "2 * MU"},
    "observations": {"y": {"prediction": "MU", "error": "additive(SIGMA + SPOIL * (1 + MU^2))"}},
    "priors": {"MU": "normal(1, 2)", "omega_MU": "normal(0, 1)"},
}

COUNTS = np.array([1, 2, 3, 5, 8, 13] * 3)
_rng = np.random.default_rng(4)
TABLE = pd.DataFrame(
    {
        "ID": np.repeat([f"s{number}" for number in range(len(COUNTS))], COUNTS),
        "TIME": np.concatenate([np.arange(count) for count in COUNTS]),
        "DV": _rng.normal(np.repeat(_rng.normal(3, 1, len(COUNTS)), COUNTS), SIGMA),
    }
)
MEANS = TABLE.groupby("ID", sort=False)["DV"].mean().to_numpy()


def compute_exact_posterior():
    """Return the exact moments in the format of a reference summary."""
    mu, omega = np.meshgrid(np.linspace(0, 6, 400), np.linspace(0.005, 4, 400))
    marginal_sd = np.sqrt(omega[..., None] ** 2 + SIGMA**2 / COUNTS)
    log_weight = stats.norm.logpdf(MEANS, mu[..., None], marginal_sd).sum(axis=-1)
    weight = np.exp(log_weight + stats.norm.logpdf(mu, 1, 2) + stats.norm.logpdf(omega))
    rows = []
    for name, value in {"MU": mu, "omega_MU": omega, "var_MU": omega**2, "twice": 2 * mu}.items():
        mean = np.average(value, weights=weight)
        rows.append((name, mean, np.sqrt(np.average((value - mean) ** 2, weights=weight)), 1e12))
    return pd.DataFrame(rows, columns=["name", "mean", "sd", "ess_bulk"])


def write_files(directory):
    TABLE.to_csv(directory / "means.csv", index=False)
    (directory / "means.yaml").write_text(json.dumps(SPEC), encoding="utf-8")
    return directory / "means.yaml"
