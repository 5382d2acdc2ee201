"""The conditional parameterization: effects scaled to each subject's approximate posterior.

With P = r inverse(Omega) + H = U U', eta = inverse(P) (h - C delta) + sqrt(r) inverse(U') z, where
delta is the Box-Cox transform of theta - theta0, and r is the residual variance relative to that at
theta0. It is a change of variables, so the posterior does not depend on the `Linearisation`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats
from stangen.codegen.data_variables import StanDataVariable
from stangen.model.model import Model, Parameter, Scale
from stangen.model.population import evaluate_population
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.tree import Expr, Ref, make_call
from stangen.schedule.stan_types import Index, Matrix, StanType, Vector

BOX_COX_LOG_LAMBDA = 1e-8  # approximates a Box-Cox power of 0, the log transform
_DATA_COMMENTS = {
    "information": "negative Hessian in the effects",
    "score": "gradient in the effects at 0",
    "cross_information": "negative derivative of the score in theta",
    "theta_reference": "the population values that it is expanded at",
    "box_cox_lambda": "the Box-Cox power of each element of theta; not 0",
    "residual_scale_index": "the residual SDs in theta",
    "residual_variance_fraction": "the fraction of the residual variance from each",
}


def apply_box_cox(delta_theta: Floats, power: Floats) -> Floats:
    return np.asarray(np.expm1(power * delta_theta) / power)


def compute_residual_variance_ratio(delta: Floats, fractions: Floats) -> Floats:
    """Return the variance relative to that at theta0, where each scale has its `fractions`."""
    return np.asarray(1 + np.expm1(2 * delta[..., fractions > 0]) @ fractions[fractions > 0])


def compute_upper_cholesky(matrix: Floats) -> Floats:
    """Return the upper triangular U in matrix = U U'.

    With no information, inverse(U') is the Cholesky factor of Omega that Stan samples. The usual
    lower factor would tie the first effects, commonly the best known, to every z and correlation.
    """
    return np.asarray(np.linalg.cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1])


@dataclass(frozen=True, eq=False)
class Linearisation:
    information: Floats  # H: subjects x effects x effects
    score: Floats  # h: subjects x effects
    cross_information: Floats  # C: subjects x effects x parameters
    theta_reference: Floats  # theta0: parameters
    box_cox_lambda: Floats  # parameters
    residual_variance_fraction: Floats  # parameters; nonzero for residual scales; sum <= 1

    @classmethod
    def create_uninformative(cls, subjects: int, effects: int, parameters: int) -> "Linearisation":
        """Return the linearisation of no data, which makes the effects non-centered."""
        arrays = (np.zeros((subjects, effects, *tail)) for tail in ([effects], [], [parameters]))
        information, score, cross_information = arrays
        zeros, powers = np.zeros(parameters), np.full(parameters, BOX_COX_LOG_LAMBDA)
        return cls(information, score, cross_information, zeros, powers, zeros.copy())

    def standardize_effects(
        self, eta: Floats, covariance: Floats, theta: Floats, offsets: Floats | None = None
    ) -> Floats:
        """Return the z that gives `eta`. Each argument has a leading axis of draws."""
        delta, fractions = theta - self.theta_reference, self.residual_variance_fraction
        ratio = compute_residual_variance_ratio(delta, fractions)[:, None, None]
        precision = (ratio * np.linalg.inv(covariance))[:, None] + self.information
        upper, delta = compute_upper_cholesky(precision), apply_box_cox(delta, self.box_cox_lambda)
        score = self.score - np.einsum("sep,dp->dse", self.cross_information, delta)
        if offsets is not None:  # see group_offsets.py
            score = score - np.einsum("sij,dsj->dsi", self.information, offsets)
        whitened_mean = np.linalg.solve(upper, score[..., None])[..., 0]
        return np.asarray(np.einsum("dsij,dsi->dsj", upper, eta) - whitened_mean) / np.sqrt(ratio)


def declare_linearisation(model: Model, effect_count: int) -> list[StanDataVariable[Linearisation]]:
    """Return the data variables that pass a `Linearisation` to Stan."""
    k, n, p = effect_count, "n_subjects", len(find_likelihood_parameters(model))
    variables: list[StanDataVariable[Linearisation]] = []

    def add_variable(
        name: str, type_: StanType, compute: Callable[[Linearisation], ArrayLike]
    ) -> None:
        variables.append(StanDataVariable(name, type_, _DATA_COMMENTS[name], compute))

    add_variable("information", Vector(k, k, n), lambda x: x.information.transpose(1, 2, 0))
    add_variable("score", Vector(k, n), lambda x: x.score.T)
    add_variable(
        "cross_information", Matrix(k, n, p), lambda x: x.cross_information.transpose(1, 0, 2)
    )
    add_variable("theta_reference", Vector(p), lambda x: x.theta_reference)
    add_variable("box_cox_lambda", Vector(p), lambda x: x.box_cox_lambda)
    scales = np.array(find_residual_scale_indices(model), np.int64)
    add_variable("residual_scale_index", Index(str(len(scales)), upper=p), lambda _: scales)
    fractions = Vector(len(scales), lower=0)
    add_variable(
        "residual_variance_fraction", fractions, lambda x: x.residual_variance_fraction[scales]
    )
    return variables


def apply_link(value: Expr, scale: Scale) -> Expr:
    return value if scale == "identity" else make_call(scale, value)


def find_likelihood_parameters(model: Model) -> list[Parameter]:
    """Return theta, the population parameters that the likelihood depends on."""
    exprs = [expr for endpoint in model.endpoints for expr in list_endpoint_expressions(endpoint)]
    exprs += [expr for item in model.compartments for expr in (item.derivative, item.initial)]
    exprs += [expr for route in model.routes for expr in route.modifiers]
    dependencies = model.collect_dependencies(exprs)
    return [item for item in model.parameters if Ref("population", item.name) in dependencies]


def find_residual_scale_indices(model: Model) -> list[int]:
    """Return the indices in theta of the positive parameters that only residual SDs depend on."""
    unscaled = tuple(
        replace(item, error=item.error and replace(item.error, arguments=()))
        for item in model.endpoints
    )
    others = find_likelihood_parameters(replace(model, endpoints=unscaled))
    return [
        index
        for index, item in enumerate(find_likelihood_parameters(model))
        if item not in others and get_link_scale(item) == "log"
    ]


def get_link_scale(parameter: Parameter) -> Scale:
    """Return the parameter's scale, or identity if its bounds exceed that scale's domain."""
    is_positive = parameter.lower is not None and parameter.lower >= 0
    is_fraction = is_positive and parameter.upper is not None and parameter.upper <= 1
    is_valid = {"log": is_positive, "logit": is_fraction, "identity": True}
    return parameter.scale if is_valid[parameter.scale] else "identity"


def build_link_expressions(model: Model) -> list[Expr]:
    parameters = find_likelihood_parameters(model)
    return [apply_link(Ref("population", p.name), get_link_scale(p)) for p in parameters]


def compute_link_values(model: Model, population: Mapping[str, ArrayLike]) -> Floats:
    shape = np.broadcast_shapes((1,), *(np.shape(value) for value in population.values()))
    values = [
        evaluate_population(model, expr, population) for expr in build_link_expressions(model)
    ]
    return np.reshape([np.broadcast_to(value, shape) for value in values], (len(values), *shape)).T


def invert_link_values(model: Model, theta: Floats) -> dict[str, Floats]:
    inverse = {"log": np.exp, "logit": lambda x: 1 / (1 + np.exp(-x)), "identity": np.asarray}
    return {
        parameter.name: inverse[get_link_scale(parameter)](theta[..., column])  # type: ignore[operator]
        for column, parameter in enumerate(find_likelihood_parameters(model))
    }
