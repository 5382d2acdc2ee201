"""The residual error models. Everything that depends on one reads its record here."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stangen.model.evaluate import compute_expression
from stangen.model.tree import Call, Expr, Number, Ref, iter_references
from stangen.spec.document import Node, SourceText
from stangen.spec.expression import SyntaxNode, parse_expression

PREDICTION = Ref("definition", "f")


class ErrorArgument(NamedTuple):
    """An argument of an error model. A negative value is rejected, unless it `is_signed`."""

    name: str  # in `ErrorModel.sd` and in the signature that users see
    stan_name: str  # of its variable in the generated program
    description: str = "residual SD"  # in error messages
    is_signed: bool = False


@dataclass(frozen=True)
class ErrorModel:
    """On `scale`, DV is normal or Student-t, centered on the prediction f, with SD `sd`.

    The properties follow from `sd` and `scale`, so a record cannot omit or contradict them.
    """

    name: str
    arguments: tuple[ErrorArgument, ...]
    sd: str  # arithmetic in the spec language, of the arguments and the untransformed f
    scale: Literal["identity", "log", "box_cox"]  # box_cox: the last argument is its power

    @property
    def sd_expression(self) -> Expr:
        return _convert_syntax(parse_expression(Node(self.sd, SourceText(__name__, self.sd), 0, 0)))

    @property
    def requires_positive_dv(self) -> bool:
        """Whether the support of DV, and of its censoring limits, is (0, inf)."""
        return self.scale != "identity"

    @property
    def has_vanishing_sd(self) -> bool:
        """Whether the SD is 0 at f = 0."""
        return self._compute_sd(0) == 0

    @property
    def requires_nonzero_prediction(self) -> bool:
        """Whether f = 0 gives a nonzero DV a likelihood of 0."""
        return self.requires_positive_dv or self.has_vanishing_sd

    @property
    def is_additive(self) -> bool:
        """Whether the distribution of DV - f is independent of f."""
        return self.scale == "identity" and PREDICTION not in iter_references(self.sd_expression)

    @property
    def is_multiplicative(self) -> bool:
        """Whether the distribution of DV / f is independent of f."""
        ratio = self._compute_sd(7) / self._compute_sd(1)
        return self.scale != "box_cox" and math.isclose(ratio, 1 if self.scale == "log" else 7)

    def _compute_sd(self, prediction: float) -> float:
        """Evaluate `sd` with each argument at a generic value, which is neither 0 nor 1."""
        values = {argument.name: 0.3 for argument in self.arguments} | {PREDICTION.name: prediction}
        return float(compute_expression(self.sd_expression, lambda ref: values[ref.name]))


def _convert_syntax(syntax: SyntaxNode) -> Expr:
    if syntax.arguments:
        return Call(syntax.text, tuple(map(_convert_syntax, syntax.arguments)))
    return Ref("definition", syntax.text) if syntax.kind == "name" else Number(float(syntax.text))


_COMBINED_ARGUMENTS = (ErrorArgument("a", "additive_sd"), ErrorArgument("b", "proportional_sd"))
_POWER_ARGUMENT = ErrorArgument("lambda", "power", "Box-Cox power", is_signed=True)

ERROR_MODELS = [
    ErrorModel("additive", (ErrorArgument("a", "sd"),), "a", "identity"),
    ErrorModel("proportional", (ErrorArgument("b", "sd"),), "b * abs(f)", "identity"),
    ErrorModel("combined", _COMBINED_ARGUMENTS, "sqrt(a^2 + (b * f)^2)", "identity"),
    ErrorModel("combined_linear", _COMBINED_ARGUMENTS, "a + b * abs(f)", "identity"),
    ErrorModel("lognormal", (ErrorArgument("s", "sd"),), "s", "log"),
    ErrorModel("box_cox", (ErrorArgument("s", "sd"), _POWER_ARGUMENT), "s", "box_cox"),
]
