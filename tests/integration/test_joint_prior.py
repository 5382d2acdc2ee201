"""`stangen prior` and `joint_prior`, against conjugate results and scipy's densities."""

import copy
import itertools

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import integrate, stats
from scipy.spatial.distance import squareform

import stangen
from stangen.analysis.borrowing.approximation import approximate_draws
from stangen.analysis.borrowing.assessment import assess_borrowing
from stangen.cli import main
from stangen.errors import DataError, InputError, SpecError
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import draw_from_prior
from stangen.spec.load import load_spec
from tests.helpers.densities import build_test_points

PRIOR_SD = 3
LINE = {
    "name": "line",
    "parameters": {"A": {}, "B": {}},
    "observations": {"y": {"prediction": "A + B * t", "error": "additive(1)"}},
    "priors": {"A": f"normal(0, {PRIOR_SD})", "B": f"normal(0, {PRIOR_SD})"},
}


def simulate_line(subject_count, seed, intercept=1.0):
    time = np.tile([1.0, 2, 3, 4], subject_count)
    dv = intercept + 0.5 * time + np.random.default_rng(seed).standard_normal(len(time))
    return pd.DataFrame({"ID": np.arange(len(time)) // 4, "TIME": time, "DV": dv.round(4)})


def update_normal(mean, covariance, table):
    """Return the conjugate posterior's mean and covariance, and the log marginal likelihood."""
    design = np.c_[np.ones(len(table)), table.TIME]
    marginal = design @ covariance @ design.T + np.eye(len(table))
    gain = covariance @ design.T @ np.linalg.inv(marginal)
    evidence = stats.multivariate_normal(design @ mean, marginal).logpdf(table.DV)
    return (
        mean + gain @ (table.DV - design @ mean),
        covariance - gain @ design @ covariance,
        evidence,
    )


VAGUE = np.zeros(2), PRIOR_SD**2 * np.eye(2)
FIRST_STUDY = simulate_line(30, seed=1)
FIRST_POSTERIOR = update_normal(*VAGUE, FIRST_STUDY)[:2]


@pytest.fixture(scope="module")
def first_fit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first") / "fit"
    return stangen.fit(LINE, directory, data=FIRST_STUDY, seed=1, draws=2000)


@pytest.fixture
def prior_file(first_fit, tmp_path):
    path = tmp_path / "first.yaml"
    result = CliRunner().invoke(main, ["prior", str(first_fit.path), "-o", str(path)])
    assert result.exit_code == 0, result.output
    return path


def build_spec(prior_file, **options):
    return LINE | {"joint_prior": {"file": str(prior_file), **options}}


@pytest.mark.parametrize("power", [1, 0.25])
def test_sequential_fit_gives_the_conjugate_posterior(prior_file, tmp_path, power):
    table, spec = simulate_line(15, seed=2), build_spec(prior_file, power=power)
    del spec["priors"]
    stangen.fit(spec, tmp_path / "fit", data=table, seed=1, draws=1500)
    prior_file.unlink()
    fit = stangen.open_fit(tmp_path / "fit")
    mean, covariance, _ = update_normal(FIRST_POSTERIOR[0], FIRST_POSTERIOR[1] / power, table)
    sd = np.sqrt(np.diag(covariance))
    assert np.abs((fit.summary["mean"] - mean) / sd).max() < 0.12
    np.testing.assert_allclose(fit.summary["sd"], sd, rtol=0.06)
    borrowing = assess_borrowing(fit)
    assert borrowing.subjects == pytest.approx(30 * power, rel=0.3)
    assert not borrowing.conflicts


@pytest.mark.validation
def test_robust_weight_is_the_ratio_of_marginal_likelihoods(prior_file, tmp_path):
    table, fits = simulate_line(6, seed=3, intercept=1.8), {}
    log_ratio = update_normal(*FIRST_POSTERIOR, table)[2] - update_normal(*VAGUE, table)[2]
    for weight in (0.9, 0, 0.3):
        spec = build_spec(prior_file, weight=weight)
        fit = stangen.fit(spec, tmp_path / f"fit{weight}", data=table, seed=1, draws=2000)
        expected = weight / (weight + (1 - weight) * np.exp(-log_ratio))
        assert fit.summary["mean"]["borrowed_weight"] == pytest.approx(expected, abs=0.06)
        fits[f"w{weight}"] = fit
    comparison = stangen.compare(fits, loo=False)
    assert list(comparison.borrowing["weight"]) == [0, 0.3, 0.9]
    assert "between the weights 0.3 and 0.9: the posterior weight" in str(comparison)


@pytest.mark.validation
def test_report_names_a_conflict(prior_file, tmp_path):
    table = simulate_line(30, seed=4, intercept=3.5)
    fit = stangen.fit(build_spec(prior_file), tmp_path / "fit", data=table, seed=1)
    page = stangen.report(fit).read_text(encoding="utf-8")
    assert "The data conflict with the joint prior for A, which pulls" in page
    assert "from line (30 subjects) has a posterior weight of 1.00" in page


@pytest.mark.parametrize(
    "table",
    [
        FIRST_STUDY,
        pd.concat([simulate_line(9, seed=5), FIRST_STUDY[:4].assign(ID=77)]),
        pd.concat([FIRST_STUDY, FIRST_STUDY.assign(TIME=9)]).sort_values(["ID", "TIME"]),
    ],
    ids=["same", "one renumbered subject", "longer follow-up"],
)
def test_the_same_observations_are_refused(prior_file, table):
    with pytest.raises(DataError, match="would count twice"):
        stangen.check(build_spec(prior_file), data=table)


def test_prior_keeps_the_named_parameters(first_fit, tmp_path):
    stangen.prior(first_fit, tmp_path / "slope.yaml", parameters=["B"])
    explanation = stangen.check(build_spec(tmp_path / "slope.yaml"))
    assert "A ~ normal(0, 3)" in explanation
    assert "B ~ joint_prior" in explanation
    with pytest.raises(InputError, match="does not estimate `C`"):
        stangen.prior(first_fit, parameters=["C"])


EFFECTS = ["A", "B", "C"]
PAIRS = [f"cor_{a}_{b}" for a, b in itertools.combinations(EFFECTS, 2)]
SHAPE = {"center": -0.2, "width": 0.8, "skew": 0.3, "tail": 0.8}
COMPONENT = {"weight": 0.5, "mean": [0] * 9, "sd": [0.8] * 9}
BLOCK = {
    "parameters": {
        "A": {"lower": 0.5, "upper": 3, "scale": "log", "unit": "L"},
        "B": {"lower": 0},
        "C": {"lower": 0, "faster_than": "B", "init": 4},
    },
    "constants": {"WT_A": 1},
    "covariates": {"WT_A": {"column": "WT", "form": "power", "reference": 70, "affects": "A"}},
    "random_effects": {name: {"block": "Omega"} for name in EFFECTS},
    "observations": {"y": {"prediction": "A + B + C", "error": "additive(1)"}},
    "priors": {"A": "normal(1, 2)", "B": "normal(0, 1)", "C": "lognormal(0, 1)"},
    "joint_prior": {
        "weight": 0.4,
        "parameters": {"A": {"lower": 0.5, "upper": 4} | SHAPE, "B": {"lower": 0} | SHAPE}
        | {name: {"lower": 0} for name in ("C", "omega_A", "omega_B", "omega_C")}
        | {name: {"lower": -1, "upper": 1} for name in PAIRS},
        "components": [COMPONENT, COMPONENT | {"mean": [0.3] * 9}],
    },
}
ONE_ROW = pd.DataFrame({"ID": [1], "TIME": [0], "WT": [70], "DV": [1]})


STATED_PRIORS = stats.truncnorm(-0.25, 1, 1, 2), stats.halfnorm(), stats.lognorm(1)


def compute_borrowed_density(x, single=None):
    """The density of BLOCK's joint prior, but with the stated prior of the parameter `single`."""

    def compute_scores(x):
        a, *positive, ab, ac, bc = x
        partial = (bc - ab * ac) / np.sqrt((1 - ab**2) * (1 - ac**2))
        u = np.log([(a - 0.5) / (4 - a), *positive])
        u[:2] = np.sinh(0.8 * np.arcsinh((u[:2] + 0.2) / 0.8) - 0.3)
        return np.r_[u, 2 * np.arctanh([ab, ac, partial])]

    jacobian = [(compute_scores(x + h) - compute_scores(x - h)) / 2e-6 for h in 1e-6 * np.eye(9)]
    kept = [k for k in range(9) if k != single]
    density = np.mean(
        [stats.norm.pdf(compute_scores(x)[kept], mean, 0.8).prod() for mean in (0, 0.3)]
    )
    rng = np.random.default_rng(1)
    scores = rng.normal(rng.choice([0, 0.3], 200_000), 0.8, (3, 200_000))
    a, b = -0.2 + 0.8 * np.sinh((np.arcsinh(scores[:2]) + 0.3) / 0.8)
    values = [0.5 + 3.5 / (1 + np.exp(-a)), np.exp(b), np.exp(scores[2])]
    if single is not None:
        density *= STATED_PRIORS[single].pdf(x[single])
        values[single] = STATED_PRIORS[single].rvs(200_000, random_state=rng)
    mass = np.mean((values[0] < 3) & (values[1] < values[2]))
    return density * abs(np.linalg.det(np.array(jacobian)[np.ix_(kept, kept)])) / mass


def compute_vague_density(x, block_prior):
    correlation, sd = np.eye(3) + squareform(x[6:]), x[3:6]
    if block_prior == "lkj(2)":
        block = np.linalg.det(correlation) * 16 / (3 * np.pi**2) * stats.halfnorm.pdf(sd).prod()
    else:
        block = stats.wishart(4, 0.2 * np.eye(3)).pdf(correlation * np.outer(sd, sd))
        block *= 8 * sd.prod() ** 3
    density = stats.truncnorm(-0.25, 1, 1, 2).pdf(x[0]) * stats.halfnorm.pdf(x[1])
    mass = integrate.quad(lambda b: stats.halfnorm.pdf(b) * stats.lognorm(1).sf(b), 0, 9)[0]
    return block * density * stats.lognorm(1).pdf(x[2]) / mass


@pytest.mark.parametrize(
    "block_prior",
    ["lkj(2)", pytest.param("wishart(4, diag(0.2, 0.2, 0.2))", marks=pytest.mark.validation)],
)
def test_robust_prior_mixes_two_normalized_densities(block_prior):
    points = np.array(
        [[1, 0.5, 2, 0.5, 0.9, 1.2, 0.5, -0.4, 0.3], [2, 1, 1.5, 1, 1, 2, -0.6, 0, 0.2]]
    )
    population = dict(zip(BLOCK["joint_prior"]["parameters"], points.T, strict=True))
    densities = []
    for weight in (0.4, 0):
        overrides = f"priors.Omega={block_prior}", f"joint_prior.weight={weight}"
        posterior, _, _ = build_test_points(BLOCK, *overrides, data=ONE_ROW)
        parameters = posterior.to_stan_parameters(
            population, dict.fromkeys(EFFECTS, np.zeros((1, 1)))
        )
        densities.append(posterior.sampling_program.compute_log_density(parameters).values)
    single_weight = 0.6 * 0.2 * 0.4 / 3
    ratio = np.exp(densities[0] - densities[1]) - (0.6 - 3 * single_weight)
    borrowed = [
        0.4 * compute_borrowed_density(x)
        + single_weight * sum(compute_borrowed_density(x, k) for k in range(3))
        for x in points
    ]
    expected = np.divide(borrowed, [compute_vague_density(x, block_prior) for x in points])
    np.testing.assert_allclose(ratio, expected, rtol=0.02)  # the masses are simulated


def test_prior_draws_have_the_stated_partial_correlations():
    model = lower_spec(load_spec(BLOCK, overrides=["joint_prior.weight=1"]))
    draws = draw_from_prior(model, 4000, np.random.default_rng(1))
    ab, ac, bc = (draws[name] for name in PAIRS)
    partial = (bc - ab * ac) / np.sqrt((1 - ab**2) * (1 - ac**2))
    assert 2 * np.arctanh(partial).std() == pytest.approx(np.hypot(0.8, 0.15), rel=0.04)


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("A", {"unit": "mL"}, "the unit of `A` is mL in the joint prior, but L"),
        ("A", {"references": {"WT": 15}}, "the reference WT of `A` is 15 in the joint prior"),
        ("A", {"scale": "identity"}, "the scale of `A` is identity"),
        ("B", {"upper": 5}, "has `upper: 5` for `B`"),
        ("VC", {}, "covers `VC`, which this spec does not estimate"),
        ("cor_B_C", None, "but not `cor_B_C`"),
    ],
)
def test_a_prior_of_another_model_is_refused(name, entry, message):
    spec = copy.deepcopy(BLOCK)
    spec["joint_prior"]["parameters"][name] = entry
    if entry is None:
        del spec["joint_prior"]["parameters"][name]
    with pytest.raises(SpecError, match=message):
        stangen.check(spec)


@pytest.mark.validation
def test_approximation_follows_skewness_and_a_second_mode():
    rng = np.random.default_rng(1)
    skewed = np.log(np.abs(rng.standard_normal(4000)))
    bimodal = rng.standard_normal(4000) + 6 * (rng.random(4000) < 0.3)
    transform, mixture = approximate_draws(np.c_[skewed, bimodal], 4000)
    draws = transform.invert_scores(mixture.draw_points(20_000, rng))
    assert stats.kstest(np.exp(draws[:, 0]), stats.halfnorm.cdf).statistic < 0.025
    exact = stats.kstest(
        draws[:, 1], lambda x: 0.7 * stats.norm.cdf(x) + 0.3 * stats.norm.cdf(x - 6)
    )
    assert exact.statistic < 0.025


def test_approximation_keeps_the_sd_of_a_rate_that_only_its_prior_bounds_above():
    """Its log has a short lower tail, a long shoulder, and then the steep fall of the prior."""
    grid = np.linspace(-4, 2, 6001)
    rate = np.exp(grid)
    weights = stats.norm.pdf(rate, 0.3, 1) * stats.norm.cdf(grid, -2, 0.15) * rate**-0.5
    weights /= weights.sum()
    expected = np.sqrt(weights @ (rate - weights @ rate) ** 2)
    rng = np.random.default_rng(0)
    logs = np.c_[rng.choice(grid, 4000, p=weights), rng.standard_normal((4000, 9))]
    transform, mixture = approximate_draws(logs, 500)
    draws = transform.invert_scores(mixture.draw_points(50_000, rng))
    assert np.exp(draws[:, 0]).std() == pytest.approx(expected, rel=0.2)
