"""Applies one substitution to every expression of a model."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from stangen.model import model as types
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Ref, rewrite_tree

_FIELDS = ("definitions", "compartments", "routes", "endpoints", "ranges", "rejection")
_CONTAINERS = (
    *(types.Definition, types.Compartment, types.Route, types.RangeConstraint),
    *(types.Endpoint, types.ResidualError, types.Distribution, types.EventProcess),
)


def rewrite_model(model: Model, replacement: Callable[[Expr], Expr | None]) -> Model:
    """Apply `rewrite_tree` to the expressions that predictions and likelihoods read."""

    def rewrite_value(value: Any) -> Any:
        if isinstance(value, Ref | Call):
            return rewrite_tree(value, replacement)
        if isinstance(value, tuple):
            return tuple(map(rewrite_value, value))
        if isinstance(value, dict):
            return {key: rewrite_value(item) for key, item in value.items()}
        if isinstance(value, _CONTAINERS):
            names = [field.name for field in fields(value)]
            return replace(value, **{name: rewrite_value(getattr(value, name)) for name in names})
        return value

    return replace(model, **{name: rewrite_value(getattr(model, name)) for name in _FIELDS})
