"""The loop that carries amounts from each subject's step to the next, all subjects at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stangen.codegen.backends.native.dosing import Dosing
from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_index_array, build_sum
from stangen.codegen.stan_ir.statements import Assignment, StatementList

BATCH = build_index_array("first : last", "batch_size")
PREVIOUS_BATCH = build_index_array("first - previous_offset : last - previous_offset", "batch_size")


@dataclass(eq=False)
class Recurrence:
    dosing: Dosing
    sums: StatementList = field(default_factory=StatementList)
    stores: StatementList = field(default_factory=StatementList)

    def add_carryover(self, name: str, factors: Mapping[str, StanExpression]) -> None:
        """Add to vector `name` the previous step's value of each key, times its factor."""
        context, steps = self.dosing.context, self.dosing.steps
        amounts = StanExpression(name, "n_steps", is_autodiff=True)
        terms = [
            factor[BATCH] * StanExpression(origin, "n_steps", is_autodiff=True)[PREVIOUS_BATCH]
            for origin, factor in factors.items()
        ]
        if context.plan.has_resets:
            terms = [steps.carryover[BATCH] * build_sum(terms)]
        value = build_sum([amounts[BATCH], *terms, build_ss2_term(self.dosing, amounts, BATCH)])
        # Assigning the sum directly would make Stan copy the full vector in every batch.
        updated = self.sums.declare(context.symbols.create_symbol(name, "next"), value)
        self.stores.add(Assignment(amounts[BATCH], updated))


def build_ss2_term(dosing: Dosing, amounts: StanExpression, step: StanExpression) -> StanExpression:
    if not dosing.context.plan.features.added_steady_states:
        return ZERO
    return dosing.steps.is_ss2[step] * amounts[dosing.steps.ss2_source[step]]
