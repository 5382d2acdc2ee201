"""Random effects in groups: those between subjects, and those of each occasion column."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats
from stangen.codegen.stan_ir.symbols import StanSymbolTable, make_symbol
from stangen.model.model import Effect, EffectBlock, Model
from stangen.model.population import build_covariance_matrix

_OCCASION_PARAMETERIZATIONS = {"centered": "semi_centered", "conditional": "non_centered"}


@dataclass(frozen=True)
class EffectGroup:
    """Effects that are the columns of one matrix, with a row for each subject or occasion."""

    per: str | None
    blocks: tuple[EffectBlock, ...]
    parameterization: str  # centered, semi_centered, non_centered or conditional

    @property
    def effects(self) -> list[Effect]:
        return [effect for block in self.blocks for effect in block.effects]

    @property
    def names(self) -> list[str]:
        return [effect.name for effect in self.effects]

    def get_column_ranges(self) -> list[tuple[EffectBlock, int, int]]:
        """Return each block with its first and last column, counting from 1."""
        ends = np.cumsum([len(block.effects) for block in self.blocks]).tolist()
        return [
            (b, end - len(b.effects) + 1, end) for b, end in zip(self.blocks, ends, strict=True)
        ]

    def get_symbol(self, symbols: StanSymbolTable, stem: str) -> str:
        return symbols.create_symbol(stem, self.per, tag="group") if self.per else make_symbol(stem)

    def get_eta_symbol(self, symbols: StanSymbolTable) -> str:
        return self.get_symbol(symbols, "eta")

    def get_sampled_symbol(self, symbols: StanSymbolTable) -> str:
        """Return the symbol of the matrix in the parameters block."""
        stem = {"centered": "phi", "semi_centered": "eta"}.get(self.parameterization, "z")
        return self.get_symbol(symbols, stem)

    def get_count_symbol(self, symbols: StanSymbolTable) -> str:
        return symbols.create_symbol("n", self.per, "levels") if self.per else "n_subjects"

    def compute_covariance(
        self, model: Model, population: Mapping[str, ArrayLike], draw_count: int
    ) -> Floats:
        matrix = np.zeros((draw_count, len(self.names), len(self.names)))
        for block, first, last in self.get_column_ranges():
            columns = slice(first - 1, last)
            matrix[:, columns, columns] = build_covariance_matrix(block, model, population)
        return matrix


def build_effect_groups(model: Model) -> list[EffectGroup]:
    by_subject = "conditional" if model.parameterization == "auto" else str(model.parameterization)
    by_occasion = _OCCASION_PARAMETERIZATIONS.get(by_subject, by_subject)
    blocks = sorted(
        model.blocks, key=lambda block: not block.is_group
    )  # subjects' effects read them
    return [
        EffectGroup(
            per, tuple(b for b in model.blocks if b.per == per), by_occasion if per else by_subject
        )
        for per in dict.fromkeys(block.per for block in blocks)
    ]


def get_effect_group(model: Model, effect: str) -> EffectGroup:
    return next(group for group in build_effect_groups(model) if effect in group.names)
