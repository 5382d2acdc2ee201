"""A base spec, and helpers to override it, lower it and evaluate its expressions."""

from stangen.model.evaluate import evaluate_expression
from stangen.model.lowering.passes import lower_spec
from stangen.model.tree import Ref
from stangen.spec.load import load_spec

BASE = """\
name: small
compartments:
  depot: {flows: {central: KA}}
  central: {volume: V, clearance: CL}
parameters:
  CL: {lower: 0, init: 2}
  V: {lower: 0, init: 10}
  KA: 1.5
  SD: {lower: 0}
random_effects: [CL, V]
observations:
  conc:
    prediction: central / V
    error: proportional(SD)
priors:
  CL: lognormal(0, 1)
  V: lognormal(2, 1)
  SD: normal(0, 1)
"""


def write_spec(directory, text):
    path = directory / "spec.yaml"
    path.write_text(text, encoding="utf-8")
    return path


def build_model(directory, *overrides, extra_yaml="", variant=()):
    return lower_spec(
        load_spec(write_spec(directory, BASE + extra_yaml), overrides=overrides, variant=variant)
    )


def evaluate_value(model, expr, **values):
    """Evaluate `expr`, binding each of `values` by name for every kind of reference."""
    kinds = ("population", "column", "state", "time")
    known = {Ref(kind, name): value for name, value in values.items() for kind in kinds}
    known |= {Ref("effect", name[4:]): value for name, value in values.items() if "eta_" in name}
    return float(
        evaluate_expression(
            model, Ref("definition", expr) if isinstance(expr, str) else expr, known
        )
    )
