"""$PRIOR NWPRI and constrained $OMEGA blocks keep their distributions."""

import math

import numpy as np
import pytest
from scipy import stats

from stangen.errors import SpecError
from stangen.model.distributions import FAMILIES
from stangen.model.evaluate import evaluate_expression
from stangen.model.mixture import compute_class_probabilities
from stangen.model.population import compute_initial_values, evaluate_population
from stangen.model.text import format_expression
from tests.helpers.control_streams import ONE_COMPARTMENT_PK, TABLE
from tests.unit.nonmem.test_import import evaluate_at_inits

TWO_EFFECTS = "CL = THETA(1)*EXP(ETA(1))\nV = THETA(2)*EXP(ETA(2))\nS1 = V\n"
ESTIMATES = {"THETA": "(0, 2) (0, 15)", "OMEGA": "BLOCK(2) 0.1 0.02 0.2"}
NEW_SPELLING = """$PRIOR NWPRI
$THETAP (3 FIX) (20 FIX)
$THETAPV BLOCK(2) 0.25 FIX 1.2 16
$OMEGAP BLOCK(2) FIXED VALUES(0.2, 0.05)
$OMEGAPD (5 FIX)
$SIGMAP 0.05 FIX
$SIGMAPD (7 FIX)
"""
OLD_SPELLING = """$PRIOR NWPRI NTHETA=2, NETA=2, NEPS=1 NTHP=2 NETP=2 NEPP=1 PLEV=0.99
$THETA (3 FIX) (20 FIX) (5 FIX) (7 FIX)
$OMEGA BLOCK(2) 0.25 FIX 1.2 16
$OMEGA BLOCK(2) 0.2 0.05 0.2 FIX
$SIGMA 0.05 FIX
"""


def compute_log_prior(model, **values):
    """The joint log density of the parameters in `values`."""
    total = 0
    for parameter in model.parameters:
        if parameter.name in values:
            arguments = [evaluate_population(model, x, values) for x in parameter.prior.arguments]
            total += (
                FAMILIES[parameter.prior.name].to_scipy(*arguments).logpdf(values[parameter.name])
            )
    return total


def describe_block_priors(model):
    return [
        (
            block.prior.name,
            *(evaluate_expression(model, x, {}).tolist() for x in block.prior.arguments),
        )
        for block in model.blocks
    ]


@pytest.mark.parametrize("records", [NEW_SPELLING, OLD_SPELLING])
def test_both_spellings_give_nonmems_densities(import_stream, records):
    model = import_stream(TWO_EFFECTS, more=records, **ESTIMATES)
    normal = stats.multivariate_normal([3, 20], [[0.25, 1.2], [1.2, 16]])
    assert compute_log_prior(model, CL=2.5, V=22) == pytest.approx(normal.logpdf([2.5, 22]))
    assert describe_block_priors(model) == [("inv_wishart", 5, [[1, 0.25], [0.25, 1]])]
    expected = stats.invwishart(7, 7 * 0.05).logpdf(0.03)
    assert compute_log_prior(model, SIGMA1_VARIANCE=0.03) == pytest.approx(expected)
    assert evaluate_at_inits(model, model.endpoints[0].error.arguments[0]) == pytest.approx(0.2)


def test_nuts_options_replace_the_inverse_wishart_and_the_normal(import_stream):
    records = NEW_SPELLING.replace("FIX 1.2", "FIX 0")
    records += "$SVARF 16\n$EST METHOD=ITS NOPRIOR=1 TTDF=4\n"
    records += "$EST METHOD=NUTS AUTO=1 OLKJDF=3 OVARF=4 SLKJDF=2"
    model = import_stream(TWO_EFFECTS, more=records, **ESTIMATES)
    assert describe_block_priors(model) == [("lkj", 3)]
    expected = stats.lognorm(0.5, scale=math.sqrt(0.2)).logpdf(0.3) + stats.t(4, 20, 4).logpdf(9)
    expected += stats.lognorm(0.25, scale=math.sqrt(0.05)).logpdf(0.1)
    assert compute_log_prior(model, omega_V=0.3, V=9, SIGMA1=0.1) == pytest.approx(expected)


def test_prior_that_the_last_step_turns_off_is_not_used(import_stream):
    model = import_stream(TWO_EFFECTS, more=OLD_SPELLING + "$EST METHOD=1 NOPRIOR=1", **ESTIMATES)
    assert describe_block_priors(model) == [("lkj", 2)]
    assert model.parameters[0].prior.name == "lognormal"


def test_zero_covariance_conditions_the_inverse_wishart(import_stream):
    model = import_stream(TWO_EFFECTS, more=NEW_SPELLING, **ESTIMATES | {"OMEGA": "BLOCK(2) 1 0 1"})
    _, df, scale = describe_block_priors(model)[0]
    joint = stats.invwishart(5, [[1, 0.25], [0.25, 1]])
    expected = joint.logpdf(np.diag([0.3, 1])) - joint.logpdf(np.diag([0.1, 1]))
    assert np.diff(stats.invwishart(df, scale).logpdf([0.1, 0.3])) == pytest.approx([expected])


def test_unused_effect_is_integrated_out(import_stream):
    model = import_stream(ONE_COMPARTMENT_PK, more=NEW_SPELLING, **ESTIMATES)
    assert describe_block_priors(model) == [("inv_wishart", 4, [[1]])]


def test_sd_with_a_prior_keeps_its_sign(import_stream):
    prior = "$PRIOR NWPRI\n$THETAP (1 FIX)X3\n$THETAPV BLOCK(3) VALUES(4, 0) FIX"
    model = import_stream(error="Y = F + THETA(3)*EPS(1)", THETA="2 15 -0.5", more=prior)
    assert (model.parameters[2].lower, model.parameters[2].init) == (None, -0.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(5 FIX)", "(1 FIX)", "improper"),
        ("$OMEGAPD (5 FIX)", "", "do not match"),
        ("(20 FIX)", "", "do not match"),
        ("NWPRI", "NWPRI NPEXP=2", "NPEXP"),
        ("$SIGMAPD", "$EST OLKJDF=2 OVARF=-1\n$SIGMAPD", "negative OVARF"),
        ("$SIGMAPD", "$TTDF (3)X2\n$SIGMAPD", "TTDF with correlated"),
        ("$PRIOR NWPRI", "", "without"),
    ],
)
def test_inexact_prior_is_refused(import_stream, old, new, message):
    with pytest.raises(SpecError, match=message):
        import_stream(TWO_EFFECTS, more=NEW_SPELLING.replace(old, new), **ESTIMATES)


@pytest.mark.parametrize(("suffix", "corner"), [("FIX", 0.01), ("FIX", 0), ("", 0)])
def test_fixed_and_banded_blocks_keep_their_covariance(import_stream, suffix, corner):
    omega = f"BLOCK(3) 0.1 0.05 0.2 {corner} -0.06 0.3 {suffix}"
    model = import_stream(TWO_EFFECTS + "F1 = EXP(ETA(3))", OMEGA=omega)
    values = model.constants | compute_initial_values(model)

    def compute_logarithms(effects):
        exprs = model.compartments[0].derivative, model.compartments[0].volume
        exprs += (model.routes[0].bioavailability,)
        rate, volume, fraction = (
            evaluate_at_inits(model, x, effects, {"central": 1}) for x in exprs
        )
        return np.log([-rate * volume, volume, fraction])

    names = [effect.name for block in model.blocks for effect in block.effects]
    factor = [compute_logarithms({x: values[f"omega_{x}"]}) - compute_logarithms({}) for x in names]
    expected = [[0.1, 0.05, corner], [0.05, 0.2, -0.06], [corner, -0.06, 0.3]]
    np.testing.assert_allclose(np.transpose(factor) @ factor, expected, atol=2e-6)
    assert len(model.parameters) == 3 + (0 if suffix else 5)
    if not suffix:
        correlation = evaluate_population(model, model.derived["COR_ETA2_ETA3"], values)
        assert correlation == pytest.approx(-0.06 / math.sqrt(0.06), rel=1e-5)


def test_labels_name_the_rows_of_a_block(import_stream):
    pk = "CL = THETA(A)*EXP(ETA(EV))\nV = THETA(B)*EXP(ETA(ECL))"
    omega = "BLOCK(2)\nECL= 0.04\nEV= 0.01 0.09 UNINT"
    model = import_stream(pk, THETA="NAMES(B, A) (0, 15) (0, 2)", OMEGA=omega)
    values = compute_initial_values(model)
    assert (values["CL"], values["omega_CL"], values["omega_V"]) == (2, 0.3, 0.2)


def test_replace_selects_the_effect_of_each_occasion(import_stream):
    model = import_stream(
        "CL = THETA(CL)*EXP(ETA(1) + ETA(OCC_CL))\nV = HALF*THETA(2)",
        TABLE.assign(OCC=1 + (TABLE.TIME > 20)),
        OMEGA="0.1\n$OMEGA BLOCK(1) 0.2\n$OMEGA BLOCK(1) SAME",
        more="$ABBR REPLACE ETA(OCC_CL)=ETA(,2 TO 3) REPLACE HALF=0.5\n"
        "$ABBR REPLACE THETA(CL,X)=THETA(1,3) DECLARE Z(2)",
    )
    assert format_expression(model.definitions["CL"].expr) == "CL * exp(eta_CL + eta_CL_OCC)"
    assert [block.per for block in model.blocks] == [None, "OCC"]
    assert evaluate_at_inits(model, model.compartments[0].volume) == 7.5


def test_same_blocks_with_no_occasion_column_share_their_sd(import_stream):
    model = import_stream(TWO_EFFECTS, OMEGA="BLOCK(1) 0.09\n$OMEGA BLOCK(1) SAME")
    assert [parameter.name for parameter in model.parameters] == ["CL", "V", "SD_ETA1", "SIGMA1"]
    assert model.constants["omega_ETA2"] == 1
    volume = evaluate_at_inits(model, model.compartments[0].volume, {"ETA2": 2})
    assert volume == pytest.approx(15 * math.exp(0.6))


def test_mixture_classes_select_their_parameters(import_stream):
    pk = """IF (MIXNUM.EQ.1) TVCL = THETA(1)
IF (MIXNUM.GE.2) TVCL = THETA(1)*THETA(3)
IF (MIXNUM.EQ.1) CL = TVCL*EXP(ETA(1))
IF (MIXNUM.EQ.2) CL = TVCL*EXP(ETA(2))
V = THETA(2)*MIXNUM
BEST = MIXEST"""
    model = import_stream(
        pk,
        THETA="(0, 2) (0, 15) (0, 0.25, 1) (0, 0.3, 1)",
        OMEGA="BLOCK(1) 0.1\n$OMEGA BLOCK(1) SAME",
        MIX="\nNSPOP = 2\nP(1) = THETA(4)\nP(2) = 1 - P(1)",
    )
    probabilities = compute_class_probabilities(model, compute_initial_values(model))
    assert list(probabilities) == pytest.approx([0.3, 0.7])
    (name,) = {effect.name for block in model.blocks for effect in block.effects} - {"POP"}
    rates = [
        evaluate_at_inits(
            model, model.compartments[0].derivative, {"POP": x, name: 1}, {"central": 1}
        )
        for x in (-2, 2)
    ]
    assert rates == pytest.approx([-2 * math.e / 15, -0.5 * math.e / 30])


def test_level_effects_are_shared_by_a_group(import_stream):
    pk = "CL = THETA(1)*EXP(ETA(1) + ETA(2))\nV = THETA(2)"
    keys = {"table": TABLE.assign(SITE=TABLE.ID), "LEVEL": "SITE=(2[1])"}
    with pytest.raises(SpecError, match=r"SITE in \$LEVEL"):
        import_stream(pk, OMEGA="BLOCK(2) 0.1 0.01 0.1", **keys)
    model = import_stream(pk, OMEGA="0.1 0.2", **keys)
    assert [(block.name, block.is_group and block.per) for block in model.blocks] == [
        ("CL", False),
        ("CL_SITE", "SITE"),
    ]
