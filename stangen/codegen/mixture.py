"""The data and expressions with which a program sums out a mixture's classes."""

from functools import lru_cache

import numpy as np

from stangen.arrays import Ints
from stangen.codegen.data_variables import ShardData
from stangen.codegen.population import PopulationEmitter
from stangen.model.model import Mixture
from stangen.model.tree import ZERO, make_call
from stangen.schedule.candidates import arrange_diagonals
from stangen.schedule.stan_types import COUNT, Index


@lru_cache(maxsize=64)
def _arrange_rows(shard: ShardData) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the shard's observed subjects, and the diagonals of their rows in each class."""
    records = shard.records
    copies, group = np.unique(records.subject[shard.rows], return_inverse=True)
    return copies[copies < records.subject_count], *arrange_diagonals(group, len(copies))


class MixtureEmitter:
    def __init__(self, population: PopulationEmitter, mixture: Mixture) -> None:
        self.labels, self.count = mixture.labels, len(mixture.labels)
        self.probabilities = population.emit_expression(make_call("list", *mixture.probabilities))
        self.shifts = None
        if mixture.shifts:
            names = next(group.names for group in population.groups if group.per is None)
            columns = [mixture.shifts.get(name, (ZERO,) * self.count) for name in names]
            rows = (", ".join(population.emit_expression(x).text for x in row) for row in columns)
            self.shifts = f"[{', '.join(f'[{row}]' for row in rows)}]"
        declare = population.context.declare_data
        declare("n_mixed", COUNT, "subjects with observations", lambda s: len(_arrange_rows(s)[0]))
        declare("n_copies", COUNT, "those, once for each class", lambda s: len(_arrange_rows(s)[3]))
        declare("n_copy_rows", COUNT, "their rows", lambda shard: len(shard.rows))
        comment = "diagonal k holds row k of every copy that has one"
        declare("n_copy_diagonals", COUNT, comment, lambda s: len(_arrange_rows(s)[2]) - 1)
        arrays = {
            "mixed_subject": Index("n_mixed", upper="n_subjects"),
            "copy_row_order": Index("n_copy_rows", upper="n_copy_rows"),
            "copy_diagonal_start": Index("n_copy_diagonals + 1", upper="n_copy_rows + 1"),
            "copy_rank": Index("n_copies", upper="n_copies"),
        }
        for position, (name, stan_type) in enumerate(arrays.items()):
            declare(name, stan_type, "", lambda s, k=position: _arrange_rows(s)[k])  # type: ignore[misc]
