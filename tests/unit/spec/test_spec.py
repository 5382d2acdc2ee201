"""What a spec means: YAML as people type it, expressions, lowering and variants."""

import math
from dataclasses import replace

import jsonschema
import pytest
from ruamel.yaml import YAML

import stangen
from stangen.dataset.reader import read_records
from stangen.errors import SpecError
from stangen.model.lowering.passes import lower_spec
from stangen.model.text import format_expression
from stangen.model.tree import Number, Ref
from stangen.resources import get_resource_directory
from stangen.spec.load import load_spec, load_variants
from tests.helpers.specs import BASE, build_model, evaluate_value, write_spec

EXAMPLES = sorted(get_resource_directory("examples").glob("*.yaml"))


def strip_locations(model):
    """Return `model` without source locations or the data paths."""
    return replace(
        model,
        locations={},
        data=replace(model.data, file=None),
        aggregate=model.aggregate and replace(model.aggregate, file=None),
        parameters=[replace(parameter, location=None) for parameter in model.parameters],
        endpoints=[replace(endpoint, location=None) for endpoint in model.endpoints],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1/2", 0.5),
        ("-X^2", -9),
        ("(-X)^2", 9),
        ("2^-1", 0.5),
        ("2^X^2", 512),
        ("(2**X)**2", 64),
        ("12 / X / 2", 2),
        ("1 - (X - 1) - 2", -3),
        ("2 * -X + .5e1", -1),
        ("(X > 2) + (X <= 2)", 1),
        ("not X == 3 or X > 2 and X < 3", 0),
        ("X.EQ.3.AND.2.lt.X", 1),
        ("1 if X < 1 else 2 if X < 2 else 3", 3),
        ("(1 if X > 1 else 2) * 5", 5),
        ("min(X, 2, 7) + max(X, 4) + abs(-X)", 9),
        ("log10(100) + sqrt(X^2) + exp(log(X)) + sin(0) + cos(0)", 9),
        ("logit(0.75) + inv_logit(log(X))", math.log(3) + 0.75),
        ("lgamma(X + 2) + Phi(1.959963984540054)", math.log(24) + 0.975),
        ("hill_curve(X, 1, 2) + hill_curve(0, 1, 0.5)", 0.9),
    ],
)
def test_expression_and_its_printed_form(tmp_path, text, expected):
    model = build_model(tmp_path, f"equations.y='{text}'")
    assert evaluate_value(model, "y", X=3) == pytest.approx(expected)
    reloaded = build_model(
        tmp_path, f"equations.y='{format_expression(model.definitions['y'].expr)}'"
    )
    assert reloaded.definitions["y"] == model.definitions["y"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-(X * Z)", "-X * Z"),
        ("-(X / Z * X)", "-X / Z * X"),
        ("-((X + 1) * Z)", "-(X + 1) * Z"),
        ("-(X + Z)", "-(X + Z)"),
        ("2 / -(X * Z)", "2 / (-X * Z)"),
        ("(-(X * Z))^2", "(-X * Z)^2"),
    ],
)
def test_a_negated_product_is_printed_without_parentheses(tmp_path, text, expected):
    model = build_model(tmp_path, f"equations.y='{text}'")
    assert format_expression(model.definitions["y"].expr) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{lower: 0, init: 2}", "{lower:0, init:2}"),
        ("{lower: 0, init: 2}", "{lower: 0., upper: .inf, init: 4/2}"),
        ("{lower: 0, init: 10}", "{<<: {lower: 0}, init: 1e1}"),
        ("KA: 1.5", "KA: {value: '1.5'}"),
        ("[CL, V]", "\n  CL:\n  V: {affects: V}"),
        (
            BASE[BASE.index("priors") :],
            "priors: {CL: lognormal(0, 1), V: lognormal(2,1), SD: normal(0, 1)}",
        ),
        ("name", "\ufeff%YAML 1.2\n---\nname"),
        ("\n", "  \r\n"),
    ],
)
def test_equivalent_yaml_gives_equal_model(tmp_path, old, new):
    text = BASE.replace(old, new)
    assert text != BASE
    assert strip_locations(lower_spec(load_spec(write_spec(tmp_path, text)))) == strip_locations(
        build_model(tmp_path)
    )


def test_yaml_keeps_text_that_resembles_numbers_or_booleans(tmp_path):
    model = build_model(
        tmp_path, "name=007", "constants={NO: 010, on: 1e-3}", "equations.y=NO + on"
    )
    assert (model.name, evaluate_value(model, "y")) == ("007", 10.001)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("allometric", 2 * (80 / 70) ** 0.1),
        ("power", 2 * (80 / 70) ** 0.1),
        ("proportional", 2 * 2),
        ("exponential", 2 * math.e),
        ("additive", 3),
        ("shift", 2 * math.e),
    ],
)
def test_covariate_forms(tmp_path, form, expected):
    effect = f"covariates.B={{column: WT, form: {form}, reference: 70, affects: CL}}"
    model = build_model(tmp_path, "parameters.B=0.1", effect, "equations.y=typical(CL)")
    assert evaluate_value(model, "CL", CL=2, WT=80, eta_CL=0.3) == pytest.approx(
        expected * math.exp(0.3)
    )
    assert evaluate_value(model, "y", CL=2, WT=80) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [("log", 0.2 * math.exp(1.3)), ("identity", 1.5), ("logit", 1 / (1 + 4 * math.exp(-1.3)))],
)
def test_shifts_and_effects_act_on_the_link_scale(tmp_path, scale, expected):
    model = build_model(
        tmp_path,
        f"parameters.KA={{value: 0.2, scale: {scale}}}",
        "constants.B=0.5",
        "covariates.B={column: AGE > 60, form: shift, affects: KA}",
        "random_effects.X={affects: KA, times: FED}",
        "priors.omega_X=normal(0, 1)",
    )
    assert evaluate_value(model, "KA", AGE=70, FED=2, eta_X=0.4) == pytest.approx(expected)


def test_typical_excludes_effects_that_enter_through_a_factor(tmp_path):
    model = build_model(
        tmp_path, "covariates.size={factor: V / 10, affects: CL}", "equations.y=typical(CL)"
    )
    assert evaluate_value(model, "y", CL=2, V=30) == 6


def test_derivatives_hold_flows_exchange_and_transit(tmp_path):
    model = build_model(
        tmp_path,
        "random_effects=null",
        "compartments.deep={volume: 20, exchange: {central: 4}, doses_from: depot, duration: 2}",
        "compartments.deep.derivative=1",
        "compartments.depot.transit={count: 1, mean_time: 4}",
    )
    state = {"depot": 2, "central": 30, "deep": 100, "depot_transit1": 8, "depot_transit2": 4}
    actual = {
        c.name: evaluate_value(model, c.derivative, CL=2, V=10, **state) for c in model.compartments
    }
    assert actual == pytest.approx(
        {
            "depot": 2 - 3,
            "central": 3 - 6 - 12 + 20,
            "deep": 12 - 20 + 1,
            "depot_transit1": -4,
            "depot_transit2": 4 - 2,
        }
    )
    assert [
        (route.number, route.entry_state, route.always_zero_order) for route in model.routes
    ] == [
        (1, "depot_transit1", False),
        (2, "central", False),
        (3, "deep", False),
        (1, "deep", True),
    ]


def test_derived_uses_population_values_through_equations(tmp_path):
    extra_yaml = (
        "equations: {K: CL / V}\nderived: {twice: 2 * half, half: log(2) / K, cv: sqrt(var_CL)}"
    )
    derived = (model := build_model(tmp_path, extra_yaml=extra_yaml)).derived
    assert evaluate_value(model, derived["twice"], CL=2, V=10) == pytest.approx(10 * math.log(2))
    assert evaluate_value(model, derived["cv"], omega_CL=0.3) == pytest.approx(0.3)


def test_a_priors_support_narrows_bounds_but_not_the_scale(tmp_path):
    model = build_model(tmp_path, "priors.CL=uniform(1, 5)")
    assert (model.parameters[0].lower, model.parameters[0].upper) == (1, 5)
    assert format_expression(model.definitions["CL"].expr) == "CL * exp(eta_CL)"


def test_only_estimated_arguments_need_a_truncation_constant(tmp_path):
    model = build_model(tmp_path, "priors.CL=normal(V, 1)", "priors.SD=exponential(V)")
    assert [parameter.truncation for parameter in model.parameters[:3]] == [
        (0, None),
        (None, None),
        (None, None),
    ]


def test_blocks_defaults_and_fixed_sds(tmp_path):
    effects = "{CL: {block: B}, V: {block: B}, KA: {}, IOV: {affects: CL, per: OCC, block: B}}"
    model = build_model(
        tmp_path, f"random_effects={effects}", "parameters.omega_V=0.2", "parameters.omega_KA=0"
    )
    assert [([e.name for e in block.effects], block.per) for block in model.blocks] == [
        (["CL", "V"], None),
        (["IOV"], "OCC"),
    ]
    assert (model.blocks[0].prior.name, model.blocks[0].prior.arguments) == ("lkj", (Number(2),))
    assert [parameter.name for parameter in model.parameters if parameter.prior.is_default] == [
        "omega_CL",
        "omega_IOV",
    ]
    assert model.blocks[0].effects[0].centered_on == (Ref("population", "CL"), "log")
    assert model.blocks[1].effects[0].centered_on is None


VARIANTS = """\
  B: normal(0, 1)
  omega_V: normal(0, 2)
covariates:
  B: {column: WT, form: power, reference: 70, affects: CL}
variants:
  weight: {with: {}, without: {covariates: {B: null}}}
  effects:
    both:
    one: {random_effects: {V: null}}
    fixed: {parameters: {SD: 0.1}}
"""


def test_a_patch_prunes_unused_parameters_and_priors(tmp_path):
    path = write_spec(tmp_path, BASE.replace("  KA: 1.5", "  KA: 1.5\n  B: {}") + VARIANTS)
    actual = {
        spec.name: [p.name for p in lower_spec(spec).parameters] for spec in load_variants(path)
    }
    assert len(actual) == 6
    assert actual["small_with_both"] == ["CL", "V", "B", "SD", "omega_CL", "omega_V"]
    assert actual["small_without_one"] == ["CL", "V", "SD", "omega_CL"]
    assert actual["small_without_fixed"] == ["CL", "V", "omega_CL", "omega_V"]
    assert load_spec(path, variant=["one"]).name == "small_with_one"


@pytest.mark.parametrize("variant", [["whit"], ["with", "without"]])
def test_invalid_variant_selection_is_rejected(tmp_path, variant):
    with pytest.raises(SpecError, match="--variant:1:"):
        load_spec(write_spec(tmp_path, BASE + VARIANTS), variant=variant)


def test_renumbering_is_rejected_once_the_data_dose_that_compartment(tmp_path):
    text = BASE.replace("parameters", "  deep: {}\n  other: {}\nparameters")
    model = lower_spec(load_spec(write_spec(tmp_path, text), overrides=["compartments.deep=null"]))
    (data := tmp_path / "data.csv").write_text("ID,TIME,AMT,CMT,DV\n1,0,1,3,.\n1,1,0,2,1\n")
    with pytest.raises(SpecError, match="renumbers `other` from CMT 4 to CMT 3"):
        read_records(model, data)
    pinned_model = build_model(tmp_path, "compartments.depot=null", "compartments.central.cmt=2")
    assert [compartment.number for compartment in pinned_model.compartments] == [2]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_match_schema_and_round_trip(tmp_path, path):
    jsonschema.validate(YAML(typ="safe").load(path), stangen.schema())
    spec = load_variants(path)[-1]
    reloaded = lower_spec(load_spec(write_spec(tmp_path, spec.to_yaml("my data.csv"))))
    # A joint prior holds arrays, so the models are compared as text.
    assert repr(strip_locations(reloaded)) == repr(strip_locations(lower_spec(spec)))
    assert reloaded.data.file == str(tmp_path / "my data.csv")


def test_schema_rejects_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(BASE.replace("volume", "vol")), stangen.schema())
