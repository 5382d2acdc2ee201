"""Expressions as numpy arithmetic, for data rules, priors and reports."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import AnyArray
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Label, Number, Ref


def _inv_logit(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _hill_curve(c: Any, c50: Any, n: Any) -> Any:
    return _inv_logit(n * (np.log(np.maximum(c, 0)) - np.log(c50)))


# The functions of the spec language, with their numbers of arguments.
FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "exp": (1, np.exp),
    "log": (1, np.log),
    "log10": (1, np.log10),
    "sqrt": (1, np.sqrt),
    "abs": (1, np.abs),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "floor": (1, np.floor),
    "mod": (2, np.mod),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "logit": (1, lambda p: np.log(p) - np.log1p(-p)),
    "inv_logit": (1, _inv_logit),
    "lgamma": (1, np.vectorize(_log_gamma, otypes=[float])),
    "Phi": (1, np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes=[float])),
    "hill_curve": (3, _hill_curve),
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": lambda left, right: left == right,  # unlike np.equal, it compares text with numbers
    "!=": lambda left, right: left != right,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "neg": np.negative,
    "if": np.where,
    "list": lambda *items: np.stack(np.broadcast_arrays(*items), axis=-1),
    **{name: function for name, (_, function) in FUNCTIONS.items()},
}


def compute_expression(expr: Expr, get_value: Callable[[Ref], ArrayLike]) -> AnyArray:
    """Evaluate `expr`. Undefined arithmetic gives NaN or infinity, and a comparison 0 or 1."""
    match expr:
        case Number(value) | Label(value):
            return np.asarray(value)
        case Ref():
            array = np.asarray(get_value(expr))
            return array.astype(float) if array.dtype.kind in "biu" else array
        case Call(function, arguments):
            values = [compute_expression(argument, get_value) for argument in arguments]
            with np.errstate(all="ignore"):
                return np.asarray(_OPERATIONS[function](*values), dtype=float)


def evaluate_expression(model: Model, expr: Expr, values: Mapping[Ref, ArrayLike]) -> AnyArray:
    """Evaluate `expr`, broadcasting over `values`, which override definitions and constants."""
    known = dict(values)

    def get_value(ref: Ref) -> ArrayLike:
        if ref not in known:
            if ref.kind == "constant":
                return model.constants[ref.name]
            if ref.kind == "definition":
                known[ref] = compute_expression(model.definitions[ref.name].expr, get_value)
        return known[ref]

    result = compute_expression(expr, get_value)
    known.clear()  # get_value refers to itself, so only a garbage collection would free these
    return result
