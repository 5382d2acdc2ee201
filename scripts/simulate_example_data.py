"""Simulate the library's data with the oracle, independently of stangen.

`python -m scripts.simulate_example_data` regenerates the files.

Each design takes one subject's parameters, number and generator, and returns that subject's rows.
"""

import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from ruamel.yaml import YAML
from scipy import special, stats
from scipy.integrate import cumulative_trapezoid, fixed_quad

from tests.helpers.oracle import Route, System, predict_rows

DATA = Path(__file__).parents[1] / "examples" / "data"
TRUE_VALUES = YAML(typ="safe").load(DATA / "true_values.yaml")
ADDITIVE_EFFECTS = {("ordinal", "BASE"), ("bcva_aggregate", "R0")}
BCVA_COLUMNS = ["ID", "TIME", "EVID", "AMT", "II", "ADDL"]
DAY_TIMES = [0.25, 0.5, 1, 2, 4, 8, 12, 24]
WEEK_TIMES = [0.25, 0.5, 0.75, 1, 1.5, 2.5, 4, 7, 12, 24, 48, 96, 168]


def build_rows(doses, *times, **columns):
    """Build rows from doses and each endpoint's sample times. Samples precede tied doses."""
    samples = [
        {"TIME": time, "EVID": 0} | ({"DVID": number} if len(times) > 1 else {})
        for number, endpoint_times in enumerate(times, 1)
        for time in endpoint_times
    ]
    rows = pd.DataFrame(samples + [{"TIME": 0, "EVID": 1} | dose for dose in doses]).fillna(0)
    rows = rows.astype({name: int for name in ("CMT", "DVID", "ADDL") if name in rows})
    return rows.sort_values("TIME", kind="stable", ignore_index=True).assign(ID=0, **columns)


def fill_predictions(rows, system, *outputs):
    """Return `rows` with DV set to the prediction of each row's endpoint."""
    system.output = lambda x, row: outputs[int(getattr(row, "DVID", 1)) - 1](x)
    return rows.assign(DV=np.where(rows.EVID == 0, predict_rows(system, rows), np.nan))


def build_linear_system(flows, routes=None):
    """Build a system from {(source, target): rate}; a target of None is elimination."""
    state_count = 1 + max(state for pair in flows for state in pair if state is not None)
    matrix = np.zeros((state_count, state_count))
    for (source, target), rate in flows.items():
        matrix[source, source] -= rate
        if target is not None:
            matrix[target, source] += rate
    return System(state_count, routes or {1: [Route(0)]}, None, matrix=lambda _: matrix)


def build_nonlinear_system(derivative, initial):
    return System(
        len(initial),
        {1: [Route(0)]},
        None,
        derivative=lambda x, _: np.array(derivative(*x)),
        initial=lambda _: initial,
    )


def build_disposition(central, clearance, volume, *peripherals):
    flows = {(central, None): clearance / volume}
    for state, (q, v) in enumerate(peripherals, central + 1):
        flows |= {(central, state): q / volume, (state, central): q / v}
    return flows


def add_lognormal_error(rows, rng, *sds):
    sd = np.array(sds)[rows.DVID - 1] if "DVID" in rows else sds[0]
    return rows.assign(DV=rows.DV * np.exp(sd * rng.standard_normal(len(rows))))


def censor_rows(rows, limit):
    below = rows.DV.lt(limit)
    return rows.assign(DV=rows.DV.mask(below), BLQ=below.astype(int))


def simulate_iv_one(p, _, rng):
    system = build_linear_system(build_disposition(0, p.CL, p.V))
    rows = fill_predictions(build_rows([{"AMT": 100}], DAY_TIMES[1:]), system, lambda x: x[0] / p.V)
    return rows.assign(DV=rows.DV * rng.normal(1, p.SIGMA, len(rows)))


def simulate_iv_two(p, _, rng):
    rows = build_rows([{"AMT": 100, "RATE": 200}], [*DAY_TIMES, 36, 48])
    system = build_linear_system(build_disposition(0, p.CL, p.VC, (p.Q, p.VP)))
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[0] / p.VC), rng, p.SIGMA)


def simulate_iv_three(p, _, rng):
    rows = build_rows([{"AMT": 100, "RATE": 400}], WEEK_TIMES)
    system = build_linear_system(build_disposition(0, p.CL, p.VC, (p.Q2, p.V2), (p.Q3, p.V3)))
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[0] / p.VC), rng, p.SIGMA)


def simulate_oral_one(
    p, _, rng, days=7, times=(0.5, 1, 2, 4, 8, 23, 143, 146, 156, 180), median_weight=70, amount=100
):
    weight = round(median_weight * rng.lognormal(0, 0.2), 1)
    clearance, volume = p.CL * (weight / 70) ** 0.75, p.V * weight / 70
    rows = build_rows([{"AMT": amount, "II": 24, "ADDL": days - 1}], times, WT=weight)
    system = build_linear_system({(0, 1): p.KA} | build_disposition(1, clearance, volume))
    return add_lognormal_error(
        fill_predictions(rows, system, lambda x: x[1] / volume), rng, p.SIGMA
    )


def simulate_borrowing(p, _, rng):
    return simulate_oral_one(p, _, rng, days=3, times=(1, 6, 47), median_weight=20, amount=30)


def simulate_oral_two(p, _, rng):
    rows = build_rows([{"AMT": 100}], [*DAY_TIMES, 36, 48, 72])
    system = build_linear_system({(0, 1): p.KA} | build_disposition(1, p.CL, p.VC, (p.Q, p.VP)))
    return censor_rows(
        add_lognormal_error(fill_predictions(rows, system, lambda x: x[1] / p.VC), rng, p.SIGMA),
        0.02,
    )


def simulate_oral_three(p, number, rng):
    rows = build_rows([{"AMT": 100, "CMT": 1 + number % 2}], WEEK_TIMES)
    flows = {(0, 1): p.KA} | build_disposition(1, p.CL, p.VC, (p.Q2, p.V2), (p.Q3, p.V3))
    system = build_linear_system(flows, {1: [Route(0, fraction=lambda _: p.F)], 2: [Route(1)]})
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[1] / p.VC), rng, p.SIGMA)


def simulate_zero_order(p, _, rng):
    rows = build_rows([{"AMT": 100, "RATE": -2}], [0.5, 1, 2, 3, 4, 6, 8, 12, 24])
    system = build_linear_system(
        build_disposition(0, p.CL, p.V), {1: [Route(0, duration=lambda _: p.D)]}
    )
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[0] / p.V), rng, p.SIGMA)


def simulate_transit(p, _, rng):
    rows = build_rows([{"AMT": 100}], [0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24])
    chain = {(state, state + 1): 4 / p.MTT for state in range(4)}
    system = build_linear_system(chain | {(4, 5): p.KA} | build_disposition(5, p.CL, p.V))
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[5] / p.V), rng, p.SIGMA)


def simulate_savic(p, _, rng):
    def compute_amount(time):
        def compute_integrand(delay):
            rate, age = p.CL / p.V, time - delay
            response = p.KA / (p.KA - rate) * (np.exp(-rate * age) - np.exp(-p.KA * age))
            return stats.gamma.pdf(delay, p.NTR + 1, scale=p.MTT / (p.NTR + 1)) * response

        return 100 * fixed_quad(compute_integrand, 0, time, n=200)[0]

    rows = build_rows([{"AMT": 100}], [0.5, 1, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 24])
    level = np.where(rows.EVID == 0, rows.TIME.map(compute_amount) / p.V, np.nan)
    return rows.assign(DV=rng.normal(level, np.hypot(p.SIGMA_ADD, p.SIGMA_PROP * level)))


def simulate_michaelis_menten(p, number, rng):
    def compute_derivative(depot, central):
        return [-p.KA * depot, p.KA * depot - p.VMAX * central / (p.KM * p.V + central)]

    rows = build_rows([{"AMT": [50, 200, 600][number % 3]}], [*DAY_TIMES[1:], 36])
    return add_lognormal_error(
        fill_predictions(
            rows, build_nonlinear_system(compute_derivative, [0, 0]), lambda x: x[1] / p.V
        ),
        rng,
        p.SIGMA,
    )


def simulate_parent_metabolite(p, _, rng):
    rows = build_rows([{"AMT": 100}], DAY_TIMES[1:], [*DAY_TIMES[2:], 48])
    system = build_linear_system({(0, 1): p.CL / p.V} | build_disposition(1, p.CLM, p.VM))
    rows = fill_predictions(rows, system, lambda x: x[0] / p.V, lambda x: x[1] / p.VM)
    return add_lognormal_error(rows, rng, p.SIGMA, p.SIGMA_M)


def simulate_effect_compartment(p, number, rng):
    rows = build_rows([{"AMT": [50, 150, 450][number % 3]}], [0.5, 2, 4, 8, 12], DAY_TIMES)
    system = build_nonlinear_system(
        lambda a, site: [-p.CL * a / p.V, p.KE0 * (a / p.V - site)], [0, 0]
    )
    rows = fill_predictions(
        rows, system, lambda x: x[0] / p.V, lambda x: p.EMAX * x[1] / (p.EC50 + x[1])
    )
    rows = add_lognormal_error(rows, rng, p.SIGMA, 0)
    return rows.assign(DV=rows.DV + (rows.DVID == 2) * rng.normal(0, p.SIGMA_E, len(rows)))


def simulate_indirect(p, number, rng, inhibits, on_production):
    max_effect, half_concentration = (-p.IMAX, p.IC50) if inhibits else (p.SMAX, p.SC50)

    def compute_derivative(amount, response):
        factor = 1 + max_effect * amount / (half_concentration * p.V + amount)
        gain, loss = (factor, 1) if on_production else (1, factor)
        return [-p.CL * amount / p.V, p.KOUT * (p.BASE * gain - response * loss)]

    doses = [{"AMT": [30, 120, 480][number % 3]}]
    rows = build_rows(doses, [1, 4, 12, 24], [0, 2, 4, 8, 12, 24, 36, 48])
    rows = fill_predictions(
        rows,
        build_nonlinear_system(compute_derivative, [0, p.BASE]),
        lambda x: x[0] / p.V,
        lambda x: x[1],
    )
    return add_lognormal_error(rows, rng, p.SIGMA, p.SIGMA_R)


def simulate_target_mediated(p, number, rng):
    def compute_derivative(drug, target):
        total = drug / p.V + target + p.KSS
        bound = (total - np.sqrt(total**2 - 4 * target * drug / p.V)) / 2
        return [
            -p.CL * (drug / p.V - bound) - p.KINT * bound * p.V,
            p.KDEG * (p.BASE - target + bound) - p.KINT * bound,
        ]

    doses = [{"AMT": [50, 200, 800][number % 3]}]
    rows = build_rows(doses, [1, 3, 7, 14, 28, 42], [0, 1, 3, 7, 14, 28, 42])
    rows = fill_predictions(
        rows,
        build_nonlinear_system(compute_derivative, [0, p.BASE]),
        lambda x: x[0] / p.V,
        lambda x: x[1],
    )
    return add_lognormal_error(rows, rng, p.SIGMA, p.SIGMA_T)


def simulate_binding_kinetics(p, number, rng):
    def compute_derivative(central, peripheral, target, bound):
        binding = 50 * (central / p.VC * target - p.KD * bound)
        exchange = p.Q * (central / p.VC - peripheral / p.VP)
        return [
            -p.CL * central / p.VC - exchange - binding * p.VC,
            exchange,
            p.KDEG * (p.BASE - target) - binding,
            binding - p.KINT * bound,
        ]

    doses = [{"AMT": [50, 200, 800][number % 3]}]
    rows = build_rows(doses, [0.1, 1, 3, 7, 14, 28, 42, 56], [0, 1, 3, 7, 14, 28, 42, 56])
    system = build_nonlinear_system(compute_derivative, [0, 0, p.BASE, 0])
    rows = fill_predictions(rows, system, lambda x: x[0] / p.VC, lambda x: x[2] + x[3])
    return add_lognormal_error(rows, rng, p.SIGMA, p.SIGMA_T)


def build_pbpk_system(p):
    venous, lung, arterial, liver = range(4)
    # Blood flow and volume: gut and spleen, which drain into the liver, then the other tissues.
    lean = [(54, 1.2), (10, 0.2), (17, 10), (41, 1.4), (14, 0.3), (65, 0.3), (58, 29), (17, 3.3)]
    tissues = [(q, v * p.KP) for q, v in [*lean, (25, 2)]] + [(17, 15 * p.KP_ADIPOSE)]
    flows = {(venous, lung): 340 / 3.4, (lung, arterial): 340 / (0.5 * p.KP)}
    flows |= {(arterial, liver): 22 / 1.7, (liver, venous): 86 / (1.8 * p.KP)}
    flows |= build_disposition(liver, p.CLINT, 1.8 * p.KP)
    for state, (q, v) in enumerate(tissues, 4):
        flows |= {(arterial, state): q / 1.7, (state, liver if state < 6 else venous): q / v}
    return build_linear_system(flows)


def simulate_pbpk(p, _, rng):
    rows = build_rows([{"AMT": 100, "RATE": 200}], [*DAY_TIMES, 36, 48])
    rows = fill_predictions(rows, build_pbpk_system(p), lambda x: x[0] / 3.4)
    return add_lognormal_error(rows, rng, p.SIGMA)


def simulate_friberg(p, number, rng):
    def compute_derivative(amount, *cells):
        growth = (1 - p.SLOPE * amount / p.V) * (p.BASE / cells[4]) ** p.GAMMA
        net = [cells[0] * (growth - 1), *-np.diff(cells)]
        return [-p.CL * amount / p.V, *(4 / p.MTT * np.array(net))]

    days = np.array([0, 4, 7, 9, 11, 14, 17, 21])
    rows = build_rows([{"AMT": [100, 200][number % 2]}], [1, 8, 24], 24 * days)
    system = build_nonlinear_system(compute_derivative, [0] + [p.BASE] * 5)
    rows = fill_predictions(rows, system, lambda x: x[0] / p.V, lambda x: x[5])
    return add_lognormal_error(rows, rng, p.SIGMA, p.SIGMA_N)


def simulate_count(p, number, rng):
    weeks = np.arange(1, 13)
    dose = np.where(weeks > 4, [0, 25, 200][number % 3], 0)
    mean = p.BASE * (1 - p.IMAX * dose / (p.ID50 + dose))
    seizures = rng.poisson(rng.gamma(p.SHAPE, mean / p.SHAPE))
    return pd.DataFrame({"TIME": weeks, "DOSE": dose, "DV": seizures})


def simulate_ordinal(p, number, rng):
    rows = build_rows([{"AMT": [50, 150, 300][number % 3]}], [0, 1, 2, 4, 6, 8, 12, 16, 24, 36])
    rows = fill_predictions(
        rows,
        build_linear_system(build_disposition(0, 4, 40)),
        lambda x: p.BASE - p.RELIEF * x[0] / 40,
    )
    latent_score = rows.DV + rng.logistic(size=len(rows))
    score = 1 + np.searchsorted([0, p.GAP2, p.GAP2 + p.GAP3], latent_score)
    return rows.assign(DV=np.where(rows.EVID == 0, score, np.nan))


def simulate_time_to_event(p, number, rng):
    amount, times = [0, 50, 150][number % 3], np.linspace(0, 84, 8401)
    time_since_dose = times[:, None] - [0, 28, 56]
    concentration = (amount / 5 * np.exp(-0.25 / 5 * time_since_dose) * (time_since_dose >= 0)).sum(
        axis=1
    )
    cumulative_hazard = cumulative_trapezoid(
        p.BASE * np.exp(-p.PROTECTION * concentration), times, initial=0
    )
    end = round(np.interp(rng.exponential(), cumulative_hazard, times), 2)
    rows = build_rows([{"AMT": amount, "II": 28, "ADDL": 2}], [end])
    return rows.assign(DV=np.where(rows.EVID == 0, float(end < 84), np.nan))


def simulate_rich_pk(p, number, rng):
    covariate_factors = rng.lognormal(0, [0.17, 0.4, 0.25, 0.15])
    weight, egfr, age, albumin = np.round([70, 80, 35, 4.3] * covariate_factors, 1)
    covariate_effect = (
        (egfr / 90) ** p.EGFR_CL * (age / 35) ** p.AGE_CL * (albumin / 4.5) ** p.ALB_CL
    )
    size, flow = weight / 70, (weight / 70) ** 0.75
    days = 7 if number % 2 else 1
    dose_times = 24 * np.arange(days) + np.r_[0, rng.uniform(-0.3, 0.3, days - 1).round(2)]
    doses = [{"TIME": time, "AMT": [5, 25, 100][number % 3], "CMT": 1} for time in dose_times]
    profile = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 23])
    times = [*profile, *(144 + profile)] if days > 1 else [*profile, 36, 48, 72, 96]
    rows = build_rows(doses, times, WT=weight, EGFR=egfr, AGE=age, ALB=albumin)
    flows = build_disposition(
        1, p.CL * flow * covariate_effect, p.VC * size, (p.Q * flow, p.VP * size)
    )
    rows = fill_predictions(
        rows, build_linear_system({(0, 1): p.KA} | flows), lambda x: 1000 * x[1] / (p.VC * size)
    )
    return censor_rows(add_lognormal_error(rows, rng, p.SIGMA), 10)


def simulate_truncated(p, number, rng):
    genotype = ["normal", "poor", "rapid"][number % 3]
    clearance = p.CL * np.exp(vars(p).get(f"GENOTYPE_CL_{genotype}", 0))
    rows = build_rows([{"AMT": 100}], [*DAY_TIMES[1:], 36], GENOTYPE=genotype)
    system = build_linear_system(build_disposition(0, clearance, p.V))
    mean = fill_predictions(rows, system, lambda x: x[0] / p.V).DV
    dv = stats.truncnorm(-mean / p.SIGMA, np.inf, mean, p.SIGMA).ppf(rng.random(len(rows)))
    flag = np.select([dv < 0.1, dv < 0.3], [1, 2], 0)
    return rows.assign(DV=np.where(flag == 0, dv, np.nan), FLAG=flag)


def simulate_circadian(p, _, rng):
    time = np.arange(1, 48, 3)
    # A normal effect over the root of a scaled chi-square is Student-t.
    median = TRUE_VALUES["circadian"]["MESOR"]
    mesor = median * (p.MESOR / median) ** np.sqrt(4 / rng.chisquare(4))
    rhythm = 1 + p.AMPLITUDE * np.cos(2 * np.pi * (time - p.PEAK) / 24)
    transformed = special.boxcox(mesor * rhythm * np.exp(p.SLEEP * (time % 24 < 6)), p.POWER)
    dv = special.inv_boxcox(rng.normal(transformed, p.SIGMA), p.POWER)
    return pd.DataFrame({"TIME": time, "DV": dv})


def simulate_mixture(p, _, rng):
    clearance = p.CL * (p.SLOW_RATIO if rng.random() < p.P_SLOW else 1)
    system = build_linear_system({(0, 1): p.KA} | build_disposition(1, clearance, p.V))
    rows = fill_predictions(build_rows([{"AMT": 100}], DAY_TIMES[1:]), system, lambda x: x[1] / p.V)
    return add_lognormal_error(rows, rng, p.SIGMA)


def simulate_pooled_studies(p, number, rng):
    study = (number + 5) // 6
    clearance = p.CL * np.random.default_rng([1, study]).lognormal(0, p.omega_CL_STUDY)
    rows = build_rows([{"AMT": 100}], [0.5, 2, 4, 8, 12, 24], STUDY=study)
    system = build_linear_system(build_disposition(0, clearance, p.V))
    return add_lognormal_error(fill_predictions(rows, system, lambda x: x[0] / p.V), rng, p.SIGMA)


def simulate_bcva_aggregate(p, number, rng, is_published=False):
    emax = p.emax0 * np.exp(p.DELTA * is_published)

    def compute_derivative(eye, response, time):
        effect = emax * (0.4 + 0.6 * np.exp(-time / 60)) * eye / (eye + 0.004 * np.exp(p.lec50))
        return [-0.077 * eye, p.k_in - p.k_out * (response - effect), 1]

    amount = 0.5 if is_published else [0, 0.1, 0.5][number % 3]
    doses = [{"AMT": amount, "II": 28, "ADDL": 5}] if amount else []
    rows = (
        build_rows(doses, [0, 7, 28, 56, 84, 112, 168, 224]).reindex(columns=BCVA_COLUMNS).fillna(0)
    )
    system = build_nonlinear_system(compute_derivative, [0, p.R0, 0])
    rows = fill_predictions(rows.astype({"ADDL": int}), system, lambda x: 100 * special.expit(x[1]))
    return rows.assign(DV=rows.DV + rng.normal(0, p.sigma, len(rows)))


def simulate_published_arm():
    table = simulate_dataset("bcva_aggregate", 150, seed=1, is_published=True)
    means = table.groupby(["TIME", "EVID"], as_index=False).mean()
    return means.assign(ID=1, N=150)[[*table.columns, "N"]].round(1)


DESIGNS = {
    design.__name__.removeprefix("simulate_"): design
    for design in (
        simulate_iv_one,
        simulate_iv_two,
        simulate_iv_three,
        simulate_oral_one,
        simulate_oral_two,
        simulate_oral_three,
        simulate_zero_order,
        simulate_transit,
        simulate_savic,
        simulate_michaelis_menten,
        simulate_parent_metabolite,
        simulate_effect_compartment,
        simulate_target_mediated,
        simulate_binding_kinetics,
        simulate_pbpk,
        simulate_friberg,
        simulate_count,
        simulate_ordinal,
        simulate_time_to_event,
        simulate_rich_pk,
        simulate_borrowing,
        simulate_bcva_aggregate,
        simulate_pooled_studies,
        simulate_mixture,
        simulate_truncated,
        simulate_circadian,
    )
} | {
    f"{action}_{process}": partial(
        simulate_indirect, inhibits=action == "inhibit", on_production=process != "loss"
    )
    for action in ("inhibit", "stimulate")
    for process in ("production", "loss")
}
SUBJECT_COUNTS = {
    "count": 30,
    "ordinal": 30,
    "time_to_event": 120,
    "rich_pk": 48,
    "borrowing": 10,
    "pooled_studies": 48,
    "mixture": 40,
}


def draw_individual(name, rng):
    values = dict(TRUE_VALUES[name])
    effect_names = [key.removeprefix("omega_") for key in values if key.startswith("omega_")]
    effect_names = [name for name in effect_names if name in values]  # the rest are of groups
    if effect_names:
        upper = np.array(
            [[values.get(f"cor_{a}_{b}", 0) for b in effect_names] for a in effect_names]
        )
        factor = np.linalg.cholesky(np.eye(len(effect_names)) + upper + upper.T)
        for key, z in zip(
            effect_names, factor @ rng.standard_normal(len(effect_names)), strict=True
        ):
            eta = values[f"omega_{key}"] * z
            values[key] = (
                values[key] + eta if (name, key) in ADDITIVE_EFFECTS else values[key] * np.exp(eta)
            )
    return SimpleNamespace(**values)


def simulate_dataset(name, subjects=None, seed=0, **design):
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    table = pd.concat(
        [
            DESIGNS[name](draw_individual(name, rng), number, rng, **design).assign(ID=number)
            for number in range(1, 1 + (subjects or SUBJECT_COUNTS.get(name, 24)))
        ],
        ignore_index=True,
    )
    return table[["ID", *table.columns.drop(["ID", "DV"]), "DV"]]


def format_csv(table):
    return table.to_csv(index=False, na_rep=".", float_format="%.5g", lineterminator="\n")


if __name__ == "__main__":
    for model in DESIGNS:
        (DATA / f"{model}.csv").write_text(format_csv(simulate_dataset(model)))
    (DATA / "bcva_aggregate_means.csv").write_text(format_csv(simulate_published_arm()))
