"""Linear compartments with no closed form: scaling and squaring, for every step at once.

Each matrix entry is one vector over the steps. The products are written out, without the entries
that are always 0 and with one variable for entries that are always equal, as in a transit chain.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from stangen.codegen.backends.native.solvers.linear import LinearSolver
from stangen.codegen.stan_ir.expression import (
    ZERO,
    StanExpression,
    build_call,
    build_sum,
)
from stangen.codegen.stan_ir.statements import Assignment, StatementList

type Entry = tuple[int, int]  # the row (target) and the column (origin)

# With a norm of at most 1/4, the series' remainder is below 2e-16.
TAYLOR_DEGREE = 11


class MatrixExponentialSolver(LinearSolver):
    template = "native/matrix_exponential.j2"
    taylor_degree = TAYLOR_DEGREE

    def __post_init__(self) -> None:
        super().__post_init__()
        self.setup_block, self.taylor_block, self.squaring_block = (
            StatementList() for _ in range(3)
        )
        # A last compartment that always holds 1 turns the constant inflows into rates.
        self._inflow_index = len(self.states)
        self._entries = self._list_nonzero_entries()
        rates = self._collect_rate_constants()
        self.squared_norm = self._build_squared_norm(rates)
        self._generator = self._declare_generator(rates)
        self._representative = self._find_equal_entries()
        distinct = list(dict.fromkeys(self._representative.values()))
        self._transition = {entry: self._declare_transition(entry) for entry in distinct}
        self._assign_together(self.taylor_block, {e: self._build_horner_step(e) for e in distinct})
        self._assign_together(self.squaring_block, {e: self._build_square(e) for e in distinct})
        for row in range(len(self.states)):
            self._declare_amount(row)

    def _list_nonzero_entries(self) -> list[Entry]:
        entries = []
        for row, target in enumerate(self.states):
            ancestors = self.upstream[target]
            entries += [(row, column) for column, s in enumerate(self.states) if s in ancestors]
            if any(self.inflow[state] != ZERO for state in ancestors):
                entries.append((row, self._inflow_index))
        if any(column == self._inflow_index for _, column in entries):
            entries.append((self._inflow_index, self._inflow_index))
        return entries

    def _collect_rate_constants(self) -> dict[Entry, StanExpression]:
        rates = {
            (row, column): -self.rates.get_exit_rate(origin)
            if origin == target
            else self.rates.get_rate(origin, target)
            for row, target in enumerate(self.states)
            for column, origin in enumerate(self.states)
        }
        return {entry: rate for entry, rate in rates.items() if rate != ZERO}

    def _build_squared_norm(self, rates: Mapping[Entry, StanExpression]) -> StanExpression:
        """Return each step's squared Frobenius norm of rate constants x step length."""
        counts = Counter(rate.negated or rate for rate in rates.values())
        total = build_sum(count * build_call("square", rate) for rate, count in counts.items())
        norm = build_call("square", self.steps.length) * self.index_by_step(total)
        return norm.as_vector("n_steps")

    def _declare_generator(
        self, rates: Mapping[Entry, StanExpression]
    ) -> dict[Entry, StanExpression]:
        """Declare the entries of the scaled matrix. Equal rates share a variable."""
        length = StanExpression("scaled_length", "n_steps", is_autodiff=True)
        step_rates = {
            entry: -self.index_by_step(rate.negated) if rate.negated else self.index_by_step(rate)
            for entry, rate in rates.items()
        }
        for row, state in enumerate(self.states):
            if self.inflow[state] != ZERO:
                step_rates[row, self._inflow_index] = self.inflow[state]
        variables: dict[str, StanExpression] = {}
        generator = {}
        for entry, rate in step_rates.items():
            magnitude = rate.negated or rate
            if magnitude.text not in variables:
                name = self._create_entry_symbol(entry, "scaled_rate")
                variables[magnitude.text] = self.setup_block.declare(name, length * magnitude)
            variable = variables[magnitude.text]
            generator[entry] = -variable if rate.negated else variable
        return generator

    def _create_entry_symbol(self, entry: Entry, *suffix: str) -> str:
        target, origin = ([*self.states, "inflow"][index] for index in entry)
        return self.names.create_symbol(origin, "to", target, *suffix, tag=entry)

    def _iter_factor_pairs(
        self, entry: Entry, left_entries: Mapping[Entry, object]
    ) -> Iterator[tuple[Entry, Entry]]:
        """Yield the nonzero terms of `entry` in a product of `left_entries` and the transition."""
        row, column = entry
        for index in range(self._inflow_index + 1):
            if (row, index) in left_entries and (index, column) in self._representative:
                yield (row, index), (index, column)

    def _find_equal_entries(self) -> dict[Entry, Entry]:
        """Map each entry to the first that stays equal to it, by partition refinement."""
        self._representative = dict.fromkeys(self._entries, (0, 0))
        while True:
            current, first_by_signature = self._representative, dict[Hashable, Entry]()
            refined = {}
            for entry in self._entries:
                horner_terms = [
                    (self._generator[left].text, current[right])
                    for left, right in self._iter_factor_pairs(entry, self._generator)
                ]
                signature = (
                    current[entry],
                    entry[0] == entry[1],
                    tuple(sorted(horner_terms)),
                    frozenset(self._count_square_terms(entry).items()),
                )
                refined[entry] = first_by_signature.setdefault(signature, entry)
            if refined == current:
                return refined
            self._representative = refined

    def _count_square_terms(self, entry: Entry) -> Counter[tuple[Entry, ...]]:
        pairs = self._iter_factor_pairs(entry, self._representative)
        return Counter(tuple(sorted(self._representative[e] for e in pair)) for pair in pairs)

    def _declare_transition(self, entry: Entry) -> StanExpression:
        value = (
            StanExpression(f"inv(tgamma({TAYLOR_DEGREE + 1}))") if entry[0] == entry[1] else ZERO
        )
        return self.setup_block.declare(
            self._create_entry_symbol(entry), value.as_vector("n_steps")
        )

    def _get_transition(self, entry: Entry) -> StanExpression:
        return self._transition[self._representative[entry]]

    def _build_horner_step(self, entry: Entry) -> StanExpression:
        """Return `entry` of generator x transition + identity / (degree - 1)!."""
        terms = [StanExpression("inv(tgamma(degree))")] if entry[0] == entry[1] else []
        for left, right in self._iter_factor_pairs(entry, self._generator):
            rate = self._generator[left]
            product = (rate.negated or rate) * self._get_transition(right)
            terms.append(-product if rate.negated else product)
        return build_sum(sorted(terms, key=lambda term: term.negated is not None))

    def _build_square(self, entry: Entry) -> StanExpression:
        """Return `entry` of transition x transition, with the entry itself factored out."""
        cofactors, terms = [], []
        for pair, count in self._count_square_terms(entry).items():
            first, second = (self._transition[e] for e in sorted(pair, key=lambda e: e != entry))
            if entry in pair:
                cofactors.append(count * second)
            else:
                terms.append(count * first * second)
        return build_sum([self._transition[entry] * build_sum(cofactors), *terms])

    def _assign_together(
        self, block: StatementList, values: Mapping[Entry, StanExpression]
    ) -> None:
        """Assign each entry a function of the old entries. Only a cycle needs a temporary."""
        pending = {self._transition[entry]: value for entry, value in values.items()}
        deferred = []
        while pending:
            unread = (
                variable
                for variable in pending
                if not any(variable.text in v.text for k, v in pending.items() if k != variable)
            )
            if variable := next(unread, None):
                block.add(Assignment(variable, pending.pop(variable)))
            else:
                variable, value = pending.popitem()
                name = self.names.create_symbol(variable.text, "next", tag=variable)
                deferred.append(Assignment(variable, block.declare(name, value)))
        for assignment in deferred:
            block.add(assignment)

    def _declare_amount(self, row: int) -> None:
        target = self.states[row]
        factors = {
            origin: self._get_transition((row, column))
            for column, origin in enumerate(self.states)
            if (row, column) in self._representative
        }
        added = build_sum(value * self.dosing.boluses.get(s, ZERO) for s, value in factors.items())
        if (row, self._inflow_index) in self._representative:
            # The sum is a copy: under --O1, the recurrence would modify a shared vector.
            added = added.as_vector("n_steps") + self._get_transition((row, self._inflow_index))
        name = self.names.get_user_symbol(target)
        self.amounts[target] = self.block.declare(name, added.as_vector("n_steps"))
        self.recurrence.add_carryover(
            name, {self.names.get_user_symbol(s): value for s, value in factors.items()}
        )
