"""The data variables that apply to a whole run, and are not split into shards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from stangen.arrays import Ints
from stangen.codegen.data_variables import StanDataVariable
from stangen.codegen.group_offsets import GroupOffset
from stangen.codegen.population import PopulationEmitter
from stangen.codegen.stan_ir.symbols import make_symbol, sanitize_comment
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.schedule.candidates import arrange_diagonals
from stangen.schedule.stan_types import COUNT, Index, Int, Real, Vector

type OutputMode = Literal["none", "subjects", "rows"]
CHECKSUM = make_symbol("program_checksum")  # replaced by its value once the program is rendered


@dataclass(frozen=True, eq=False)
class RunData:
    records: Records
    program_id: int
    prior_only: bool
    output: OutputMode
    rows: Ints  # indices of the records to predict, in the order of ipred

    @cached_property
    def subject_diagonals(self) -> tuple[Ints, Ints, Ints]:
        records = self.records
        if records.arms:  # the rows of a virtual subject add 0 to those of its owner
            return arrange_diagonals(records.owner[self.rows], records.subject_count)
        return arrange_diagonals(records.subject[self.rows], len(records.subject_ids))


type RunVariable = StanDataVariable[RunData]


def declare_settings(population: PopulationEmitter) -> list[RunVariable]:
    """Return the checksum, the output flags, and the counts of subjects and occasions."""
    variables: list[RunVariable] = []

    def add_int(name: str, type_: Int, comment: str, compute: Callable[[RunData], int]) -> None:
        variables.append(StanDataVariable(name, type_, comment, lambda run: int(compute(run))))

    def count_levels(per: str | None, run: RunData) -> int:
        return len(build_effect_levels(run.records, per).labels)

    def find_levels(offset: GroupOffset, run: RunData) -> Ints:
        return offset.find_levels(run.records)

    flag, comment = Int(lower=0, upper=1), "rejects data written for another program"
    add_int("program_id", Int(lower=CHECKSUM, upper=CHECKSUM), comment, lambda run: run.program_id)
    add_int("prior_only", flag, "1 leaves the likelihood out", lambda run: run.prior_only)
    add_int("save_rows", flag, "1 saves ipred, log_lik and replicate", lambda r: r.output == "rows")
    add_int("save_subjects", flag, "1 saves subject_log_lik", lambda run: run.output == "subjects")
    add_int("n_subjects", Int(lower=1), "", lambda run: run.records.subject_count)
    for group in population.groups:
        if group.per:
            name = group.get_count_symbol(population.symbols)
            comment = f"occasions by {sanitize_comment(group.per)}, over all subjects"
            if group.blocks[0].is_group:
                comment = f"groups of subjects by {sanitize_comment(group.per)}"
            add_int(name, Int(lower=1), comment, partial(count_levels, group.per))
    for offset in {offset.group.per: offset for offset in population.group_offsets}.values():
        type_ = Index("n_subjects", upper=offset.group.get_count_symbol(population.symbols))
        name, compute = offset.get_index_symbol(population.symbols), partial(find_levels, offset)
        variables.append(StanDataVariable(name, type_, "each subject's group", compute))
    return variables


def declare_subject_sums(class_count: int | None) -> list[RunVariable]:
    """Return the arguments with which `sum_by_group` adds up each subject's rows."""
    size = f"{class_count} * n_subjects" if class_count else "n_subjects"
    variables: list[RunVariable] = [
        StanDataVariable("n_rows", COUNT, "of all endpoints", lambda run: len(run.rows)),
        StanDataVariable(
            "n_row_diagonals",
            COUNT,
            "diagonal k holds row k of every subject that has one",
            lambda run: len(run.subject_diagonals[1]) - 1,
        ),
        StanDataVariable(
            "row_order",
            Index("n_rows", upper="n_rows"),
            "the rows, diagonal by diagonal",
            lambda run: run.subject_diagonals[0],
        ),
        StanDataVariable(
            "row_diagonal_start",
            Index("n_row_diagonals + 1", upper="n_rows + 1"),
            "where each diagonal begins",
            lambda run: run.subject_diagonals[1],
        ),
        StanDataVariable(
            "subject_rank",
            Index(size, upper=size),
            "each subject's position in a diagonal",
            lambda run: run.subject_diagonals[2],
        ),
    ]
    if class_count:

        def find_observed(run: RunData) -> Ints:
            subjects = np.arange(len(run.records.subject_ids))
            return np.isin(subjects, run.records.subject[run.rows]).astype(np.int64)

        comment = "1 if the subject has rows, and so shifted effects; class by class"
        variables.append(StanDataVariable("is_shifted", Vector(size), comment, find_observed))
    return variables


def declare_constants(population: PopulationEmitter) -> list[RunVariable]:
    def declare_constant(name: str, value: float) -> RunVariable:
        return StanDataVariable(
            population.symbols.get_user_symbol(name), Real(), "", lambda _: value
        )

    return [declare_constant(*item) for item in population.model.constants.items()]
