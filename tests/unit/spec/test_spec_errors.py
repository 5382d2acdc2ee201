"""Each spec error's message is a golden file. UPDATE_GOLDEN=1 regenerates them."""

import os
from pathlib import Path

import pytest

from stangen.errors import SpecError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.paths import DATA_DIRECTORY
from tests.helpers.specs import BASE, write_spec

GOLDEN = DATA_DIRECTORY / "spec_errors"
PREDICTION, ERROR, EFFECTS = "central / V", "error: proportional(SD)", "[CL, V]"
BLOCK = "{CL: {block: Omega}, V: {block: Omega}}"


def edit_base(old, new, extra_yaml=""):
    assert old in BASE
    return BASE.replace(old, new, 1) + extra_yaml


def build_equation_chain(count, term):
    lines = [f"  x{n + 1}: {term.format(f'x{n}')}\n" for n in range(count)]
    return BASE + "equations:\n  x0: t\n" + "".join(lines)


def build_alias_bomb():
    lines = [f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9)]
    return "constants:\n  a0: &a0 1\n" + "".join(lines)


def build_axes(count):
    return (
        BASE
        + "variants:\n"
        + "".join(f"  x{n}: {{a{n}: {{}}, b{n}: {{}}}}\n" for n in range(count))
    )


# The spec, then any settings.
INVALID_SPECS = {
    "yaml_tab": edit_base("  depot", "\tdepot"),
    "yaml_unclosed": edit_base("init: 2}", "init: 2"),
    "yaml_tag": edit_base(ERROR, f"{ERROR}\n    when: ! BLQ"),
    "yaml_python_tag": edit_base("small", "!!python/object/apply:os.getcwd []"),
    "yaml_repeated_key": edit_base("  KA: 1.5", "  CL: 1.5"),
    "yaml_no_space": edit_base("  KA: 1.5", "  KA:1.5"),
    "yaml_split_list": edit_base(
        f"\n    prediction: {PREDICTION}\n    {ERROR}", " {distribution: categorical([0.5, 0.5])}"
    ),
    "yaml_empty": "",
    "key_unknown": edit_base("clearance", "clearence"),
    "key_synonym": edit_base("KA}}", "KA}, tlag: 1}"),
    "key_missing": BASE + "covariates: {B: {column: WT, form: power}}\n",
    "key_without_value": edit_base("clearance: CL", "clearance: "),
    "key_bad_choice": BASE + "parameterization: noncentered\n",
    "name_unsafe": edit_base("small", "../small"),
    "name_twice": BASE + "equations:\n  V: 2 * CL\n",
    "name_reserved": BASE + "constants: {t: 1}\n",
    "name_wrong_case": edit_base("central: KA", "central: Ka"),
    "expression_unclosed": edit_base(PREDICTION, "central / (V + 1"),
    "expression_no_operator": edit_base(PREDICTION, "1000 central / V"),
    "expression_folded": edit_base(PREDICTION, ">\n      central\n      / / V"),
    "expression_quoted": edit_base(PREDICTION, '"central / EXP(V)"'),
    "expression_assignment": edit_base(ERROR, f"{ERROR}\n    when: DVID = 1"),
    "expression_chained": edit_base(PREDICTION, "central * (1 < WT < 2)"),
    "expression_arguments": edit_base(PREDICTION, "hill_curve(central, V)"),
    "expression_label": edit_base(PREDICTION, 'central / V + (CL == "F")'),
    "expression_stan_code": edit_base(PREDICTION, "central; target += 1"),
    "expression_unknown_effect": edit_base(PREDICTION, "central / V * exp(eta_KA)"),
    "equations_cycle": BASE + "equations:\n  a: b + 1\n  b: 2 * a\n",
    "derived_of_column": BASE + "equations: {K: CL / WT}\nderived: {half_life: log(2) / K}\n",
    "lag_of_state": edit_base("KA}}", "KA}, lag: central}"),
    "flow_to_nowhere": edit_base("{central: KA}", "{centrl: KA}"),
    "flow_negative": edit_base("KA: 1.5", "KA: -1.5"),
    "clearance_no_volume": edit_base("volume: V, ", ""),
    "exchange_both_sides": edit_base(
        "CL}", "CL, exchange: {deep: 1}}\n  deep: {volume: 1, exchange: {central: 1}}"
    ),
    "cmt_twice": edit_base("CL}", "CL, cmt: 1}"),
    "transit_negative": edit_base("KA}}", "KA}, transit: {count: -2.5, mean_time: 1}}"),
    "init_out_of_bounds": edit_base("init: 2", "init: -2"),
    "scale_open": edit_base("init: 2", "upper: 5"),
    "covariate_no_reference": BASE
    + "constants: {B: 1}\ncovariates: {B: {column: WT, form: power, affects: CL}}\n",
    "covariate_no_coefficient": BASE
    + "covariates: {B: {column: WT, form: additive, affects: CL}}\n",
    "covariate_on_logit": edit_base(
        "init: 2", "scale: logit", "covariates: {B: {factor: WT, affects: CL}}\n"
    ),
    "effect_no_parameter": edit_base(EFFECTS, "[CL, VC]"),
    "prior_missing": edit_base("  CL: lognormal(0, 1)\n", ""),
    "prior_missing_omega": edit_base("{lower: 0, init: 2}", "{}"),
    "prior_on_fixed": BASE + "  KA: normal(0, 1)\n",
    "prior_stray": BASE + "  omega_Cl: normal(0, 1)\n",
    "prior_discrete": edit_base("SD: normal(0, 1)", "SD: poisson(1)"),
    "prior_negative_sd": edit_base("lognormal(2, 1)", "lognormal(2, -1)"),
    "prior_moving_support": edit_base("lognormal(2, 1)", "uniform(0, CL)"),
    "prior_no_cdf": edit_base("lognormal(2, 1)", "loglogistic(CL, 2)").replace(
        "lower: 0, init: 10", "lower: 1"
    ),
    "prior_cycle": edit_base("lognormal(2, 1)", "normal(CL, 1)").replace(
        "lognormal(0, 1)", "normal(V, 1)"
    ),
    "wishart_size": edit_base(EFFECTS, BLOCK, "  Omega: wishart(4, diag(1, 1, 1))\n"),
    "wishart_indefinite": edit_base(EFFECTS, BLOCK, "  Omega: wishart(4, [[1, 2], [2, 1]])\n"),
    "wishart_and_omega": edit_base(
        EFFECTS, BLOCK, "  Omega: wishart(4, diag(1, 1))\n  omega_V: normal(0, 1)\n"
    ),
    "endpoint_two_likelihoods": edit_base(ERROR, f"{ERROR}\n    distribution: poisson(1)"),
    "endpoint_no_when": edit_base(ERROR, f"{ERROR}\n  pd: {{prediction: 1, {ERROR}}}"),
    "endpoint_censored_no_cdf": edit_base(
        ERROR, "distribution: poisson_log(SD)\n    censored: {when: BLQ, below: 1}"
    ),
    "variant_expression": BASE + "variants:\n  axis:\n    odd: {priors: {CL: normal(1)}}\n",
    "variant_unchosen_key": BASE + "variants:\n  axis:\n    a: {}\n    b: {prior: {}}\n",
    "variant_shared_key": BASE
    + "variants:\n  x: {a: {target: stan}}\n  y: {b: {target: torsten}}\n",
    "variant_renumbers": BASE + "variants:\n  route:\n    iv: {compartments: {depot: null}}\n",
    "variant_idle_removal": BASE + "variants:\n  axis:\n    a: {random_effects: {Cl: null}}\n",
    "variant_ambiguous_list": BASE + "variants:\n  axis:\n    a: {random_effects: [CL]}\n",
    "set_expression": (BASE, "observations.conc.prediction=central / / V"),
    "set_unknown_key": (BASE, "parameters.CL.inti=3"),
    "set_unused_constant": (
        BASE + "constants: {dose: 1}\nequations: {x: dose}\n",
        "constants.does=2",
    ),
    "set_no_value": (BASE, "threading"),
    "limit_size": BASE + "#" * 200_000,
    "limit_nesting": "name: " + "[" * 30 + "]" * 30,
    "limit_aliases": build_alias_bomb(),
    "limit_depth": edit_base(PREDICTION, "(" * 101 + "V" + ")" * 101),
    "limit_expanded_terms": build_equation_chain(40, "{0} + {0}"),
    "limit_expanded_depth": build_equation_chain(3000, "{0} + 1"),
    "limit_variants": build_axes(40),
}


@pytest.mark.parametrize("name", INVALID_SPECS)
def test_error_message_matches_golden_file(name, tmp_path, monkeypatch):
    text, *overrides = (
        [INVALID_SPECS[name]] if isinstance(INVALID_SPECS[name], str) else INVALID_SPECS[name]
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError) as caught:
        lower_spec(load_spec(write_spec(Path(), text), overrides=overrides))
    golden = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(f"{caught.value}\n", encoding="utf-8")
    assert f"{caught.value}\n" == golden.read_text(encoding="utf-8")
