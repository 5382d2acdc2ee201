"""The model that a fit with aggregate data samples (Weber et al. 2018).

Each published arm is represented by virtual subjects, which are solved with the real ones. Their
random effects are the covariance's Cholesky factor times fixed standard normal scores, which are
data columns. Their rows belong to endpoints that give the mean and the variance of DV.
"""

from dataclasses import replace

from stangen.model import tree
from stangen.model.error_models import PREDICTION
from stangen.model.model import Definition, EffectBlock, Endpoint, Model, Scale
from stangen.model.rewriting import rewrite_model
from stangen.model.tree import ONE, Expr, Number, Ref, make_call

# The spaces keep these names apart from every name of a spec.
IS_VIRTUAL = Ref("column", "is virtual")


def get_score_column(effect: str) -> str:
    return f"virtual z {effect}"


def has_known_moments(endpoint: Endpoint) -> bool:
    error = endpoint.error
    return bool(error and not (error.df or endpoint.truncation) and error.model.scale != "box_cox")


def apply_shift(value: Expr, scale: Scale, shift: Expr) -> Expr:
    if scale == "logit":
        return make_call("inv_logit", tree.add(make_call("logit", value), shift))
    return (
        tree.multiply(value, make_call("exp", shift)) if scale == "log" else tree.add(value, shift)
    )


def add_virtual_subjects(model: Model) -> Model:
    """Return the model with a further endpoint for each one that `has_known_moments`."""
    assert model.aggregate is not None
    definitions: dict[str, Definition] = {}
    substitutes: dict[Expr, Expr] = {}
    for block in model.blocks:
        for effect, value in zip(
            block.effects, _build_virtual_effects(model, block, definitions), strict=True
        ):
            ref = Ref("effect", effect.name)
            own = tree.multiply(ref, tree.subtract(ONE, IS_VIRTUAL))
            substitutes[ref] = Ref("definition", name := f"eta_{effect.name} or virtual")
            definitions[name] = Definition(tree.add(own, value), True)
    for parameter in model.parameters:
        if shift := model.aggregate.shifts.get(parameter.name):
            ref = Ref("population", parameter.name)
            substitutes[ref] = Ref("definition", name := f"{parameter.name} shifted")
            value = apply_shift(ref, parameter.scale, tree.multiply(shift, IS_VIRTUAL))
            definitions[name] = Definition(value, True)
    virtual = [
        _build_moments(endpoint) for endpoint in model.endpoints if has_known_moments(endpoint)
    ]
    model = rewrite_model(replace(model, endpoints=(*model.endpoints, *virtual)), substitutes.get)
    return replace(model, definitions=definitions | dict(model.definitions))


def _build_virtual_effects(
    model: Model, block: EffectBlock, definitions: dict[str, Definition]
) -> list[Expr]:
    """Return L z, and add the Cholesky factor of the block's correlations to `definitions`."""
    names, effects = [effect.name for effect in block.effects], []
    factor: list[list[Expr]] = []
    for i, name in enumerate(names):
        row: list[Expr] = []
        factor.append(row)
        for j, other in enumerate(names[: i + 1]):
            correlation = ONE if i == j else Ref("population", f"cor_{other}_{name}")
            rest = tree.subtract(correlation, tree.sum_terms(map(tree.multiply, row, factor[j])))
            value = (
                tree.divide(rest, factor[j][j]) if j < i else make_call("sqrt", rest) if i else ONE
            )
            if j:
                definitions[key := f"{block.name} factor {i + 1} {j + 1}"] = Definition(
                    value, False
                )
                value = Ref("definition", key)
            row.append(value)
        scores = (Ref("column", get_score_column(other)) for other in names)
        omega = Ref(
            "constant" if f"omega_{name}" in model.constants else "population", f"omega_{name}"
        )
        effects.append(tree.multiply(omega, tree.sum_terms(map(tree.multiply, row, scores))))
    return effects


def _build_moments(endpoint: Endpoint) -> Endpoint:
    error, mean = endpoint.error, endpoint.prediction
    assert error is not None and mean is not None
    values: dict[Expr, Expr] = {PREDICTION: mean}
    for argument, expr in zip(error.model.arguments, error.arguments, strict=True):
        values[Ref(PREDICTION.kind, argument.name)] = expr
    variance: Expr = make_call(
        "^", tree.rewrite_tree(error.model.sd_expression, values.get), Number(2)
    )
    if error.model.scale == "log":
        mean = tree.multiply(mean, make_call("exp", tree.divide(variance, Number(2))))
        excess = tree.subtract(make_call("exp", variance), ONE)
        variance = tree.multiply(make_call("^", mean, Number(2)), excess)
    name = f"virtual {endpoint.name}"
    return Endpoint(name, mean, None, None, None, None, (), endpoint.location, variance=variance)
