"""The scale on which a residual error is symmetric: that of DV, its log, or a Box-Cox transform."""

from dataclasses import dataclass

import numpy as np

from stangen.arrays import Floats
from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_call
from stangen.codegen.stan_ir.translation import LOG_FLOOR

INFINITY = 1e30  # an infinite limit would make gradients NaN
_POWER_OFFSET = 1e-8  # keeps a Box-Cox power of 0, the log transform, defined
_MAX_EXPONENT = 60


@dataclass(frozen=True)
class ErrorScale:
    """Data reach Stan as logs if `is_logged`; `power` then applies the Box-Cox transform."""

    is_logged: bool = False
    power: StanExpression | None = None

    def prepare_data(self, values: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            prepared = np.log(np.maximum(values, 0)) if self.is_logged else values
        return np.asarray(np.clip(prepared, -INFINITY, INFINITY))

    def transform_data(self, prepared: StanExpression) -> StanExpression:
        if self.power is None:
            return prepared
        power = self.power + _POWER_OFFSET
        return build_call("expm1", build_call("fmin", power * prepared, _MAX_EXPONENT)) / power

    def transform_prediction(self, prediction: StanExpression) -> StanExpression:
        prepared = build_call("log", prediction + LOG_FLOOR) if self.is_logged else prediction
        return self.transform_data(prepared)

    def invert_draws(self, draws: StanExpression) -> StanExpression:
        if self.power is not None:
            power = self.power + _POWER_OFFSET
            draws = build_call("log", build_call("abs", 1 + power * draws)) / power
        return build_call("exp", draws) if self.is_logged else draws

    def add_log_jacobian(self, density: StanExpression, prepared: StanExpression) -> StanExpression:
        """Convert a log density on this scale to one of DV."""
        if self.power is None:
            return density - (prepared if self.is_logged else ZERO)
        return density + (self.power - 1) * prepared
