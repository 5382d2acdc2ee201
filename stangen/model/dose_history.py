"""The computed columns `tad` and `last_dose`, of all doses or of those to one compartment."""

from dataclasses import dataclass

import numpy as np

from stangen.arrays import Ints, Mask
from stangen.model.model import Model
from stangen.model.tree import Ref

QUANTITIES = ("tad", "last_dose")


@dataclass(frozen=True)
class DoseHistory:
    compartment: str | None = None  # None: doses to any compartment

    def get_column(self, quantity: str) -> str:
        return f"{quantity}({self.compartment})" if self.compartment else quantity

    def match_doses(self, model: Model, cmt: Ints) -> Mask:
        """Return a mask of the doses whose `cmt` belongs to this history."""
        numbers = [route.number for route in model.routes if route.name == self.compartment]
        return np.isin(cmt, numbers) | (self.compartment is None)


def parse_dose_history(ref: Ref) -> tuple[str, DoseHistory] | tuple[None, None]:
    """Return the quantity and the history that `ref` reads, or (None, None)."""
    quantity, _, argument = ref.name.partition("(")
    if ref.kind not in ("column", "midpoint", "dose_time") or quantity not in QUANTITIES:
        return None, None
    return quantity, DoseHistory(argument.removesuffix(")") or None)


def is_clock(ref: Ref) -> bool:
    """Whether the reference is `t` or a `tad`, which advance between records."""
    return ref.kind == "time" or (ref.kind == "column" and parse_dose_history(ref)[0] == "tad")


def list_dose_histories(model: Model) -> list[DoseHistory]:
    """Return the history of all doses, and each per-compartment history that the spec reads."""
    parsed = (parse_dose_history(Ref("column", name))[1] for name in ("tad", *model.locations))
    return list(dict.fromkeys(filter(None, parsed)))


def list_computed_columns(model: Model) -> list[str]:
    histories = list_dose_histories(model)
    return [history.get_column(quantity) for history in histories for quantity in QUANTITIES]
