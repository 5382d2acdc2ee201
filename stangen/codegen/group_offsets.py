"""Group effects in the conditional parameterization of the subjects' effects.

Dense data fix the sum of a subject's effect and its group's on one parameter. So a group effect
enters the quadratic approximation as an offset of the subject's effect, which then compensates for
it. Otherwise a group effect could move only together with all of its subjects' z.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Ints
from stangen.codegen.effects import EffectGroup, build_effect_groups
from stangen.codegen.stan_ir.symbols import StanSymbolTable
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.model.model import Model


@dataclass(frozen=True)
class GroupOffset:
    group: EffectGroup
    group_column: int  # from 0, as is the next
    subject_column: int

    def get_index_symbol(self, symbols: StanSymbolTable) -> str:
        return symbols.create_symbol("subject", str(self.group.per), tag="offset")

    def find_levels(self, records: Records) -> Ints:
        """Return each subject's level of the group."""
        first_rows = np.unique(records.subject, return_index=True)[1][: records.subject_count]
        return build_effect_levels(records, self.group.per).index_of_row[first_rows]


def list_group_offsets(model: Model) -> list[GroupOffset]:
    groups, offsets = build_effect_groups(model), []
    effects = next(
        (group.effects for group in groups if group.parameterization == "conditional"), []
    )
    for group in (group for group in groups if group.blocks[0].is_group):
        for group_column, shared in enumerate(group.effects):
            covered: set[str] = set()
            for column, effect in enumerate(effects):
                if effect.affects and set(effect.affects) <= set(shared.affects) - covered:
                    covered.update(effect.affects)
                    offsets.append(GroupOffset(group, group_column, column))
    return offsets


def compute_group_offsets(
    model: Model, records: Records, effects: Mapping[str, ArrayLike], shape: tuple[int, ...]
) -> Floats:
    """Return the offset of each subject's effects, with `shape` [draws, subjects, effects]."""
    total = np.zeros(shape)
    for offset in list_group_offsets(model):
        levels, name = offset.find_levels(records), offset.group.names[offset.group_column]
        values = np.broadcast_to(effects[name], (shape[0], levels.max() + 1))
        total[..., offset.subject_column] += values[:, levels]
    return total
