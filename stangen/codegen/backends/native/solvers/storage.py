"""Where an ODE solver keeps the amounts between its steps."""

from stangen.codegen.backends.native.dosing import Dosing
from stangen.codegen.backends.native.solvers.steady_state import NewtonIteration
from stangen.codegen.stan_ir.expression import ONE, ZERO, StanExpression
from stangen.codegen.stan_ir.statements import Assignment, StatementList

type Amounts = dict[str, StanExpression]  # by state


class AmountStorage:
    """One vector for each state, by step or, if steady states repeat steps, by slot.

    Attributes:
        index: What the solver's loop stores in one iteration.
        step: The steps of that iteration.
        amounts: At the end of each step, after the loop and `result_block`.
    """

    def __init__(self, dosing: Dosing, setup_block: StatementList, index: StanExpression) -> None:
        self.dosing, self.index, self.result_block = dosing, index, StatementList()
        context, source = dosing.context, dosing.steps.ss2_source
        symbols = {s: context.symbols.get_user_symbol(s) for s in context.plan.structure.ode_states}
        self.newton, self.step = None, index
        if context.plan.solves_steady_states:
            self.newton = NewtonIteration(dosing, setup_block, self.result_block)
            self.step, self._stored = context["slot_step"][index], self.newton.slot_amounts
            self._previous = context["slot_previous"][index]
            self._ss2_source = context["step_slot"][source[self.step]]
            self.amounts = {
                state: self.result_block.declare(symbols[state], values[context["step_slot"]])
                for state, values in self._stored.items()
            }
        else:
            empty = ZERO.as_vector("n_steps")
            self._stored = {s: setup_block.declare(name, empty) for s, name in symbols.items()}
            self._previous, self._ss2_source = context["step_previous"][index], source[index]
            self.amounts = self._stored

    def build_start_amounts(self) -> Amounts:
        """Return the carryover plus any bolus."""
        dosing = self.dosing
        # A subject's first step reads amounts that are still 0, so only resets need the flag.
        carryover = dosing.steps.carryover[self.step] if dosing.context.plan.has_resets else ONE
        return {
            state: carryover * values[self._previous] + dosing.boluses.get(state, ZERO)[self.step]
            for state, values in self._stored.items()
        }

    def store_amounts(self, block: StatementList, amounts: Amounts) -> None:
        context = self.dosing.context
        for state, values in self._stored.items():
            amount = amounts[state]
            if context.plan.features.added_steady_states:
                added = self.dosing.steps.is_ss2[self.step] * values[self._ss2_source]
                # Assigning the sum directly would make Stan copy the full vector.
                amount = block.declare(context.symbols.create_symbol(state, "sum"), amount + added)
            block.add(Assignment(values[self.index], amount))
