"""Variables that keep their value from the previous record, as computed columns."""

from collections.abc import Iterable

import numpy as np

from stangen.model import tree
from stangen.model.computed_columns import FIRST_RECORD, make_previous_ref
from stangen.model.tree import ONE, ZERO, Call, Expr, Ref, make_call, rewrite_tree
from stangen.nonmem.code import INITIALIZATION_FLAG, Interpreter, get_carried_name, is_unset
from stangen.nonmem.equations import fold_call, select_condition, strip_version

_FIRST_RECORD_VALUES: dict[Expr, Expr] = {FIRST_RECORD: ONE, INITIALIZATION_FLAG: ONE}


class CarriedVariables:
    """Replaces the placeholders of carried variables in the definitions of `code`."""

    def __init__(self, code: Interpreter, dynamics: list[Expr], observation: Expr) -> None:
        self.code, self.dynamics, self.observation = code, dynamics, observation
        self.original = dict(code.definitions)
        self.columns: dict[str, Ref] = {}  # by definition

    def translate_variables(self, names: Iterable[str]) -> None:
        """A variable with no exact translation keeps its placeholder."""
        names = [name for name in names if self._is_updated_once_per_record(name)]
        recurrences = {name for name in names if self._is_fixed_by_data(name)}
        for version in reversed(list(self.original)):
            ref = Ref("definition", version)
            if strip_version(version) in recurrences and ref in self._collect_live_refs():
                leaves = self.code.collect_refs(ref)
                if any(map(is_unset, leaves)) and self._has_only_data_leaves(leaves, set()):
                    self.code.definitions[version] = self._compute_definition(ref)
        for ref in self._collect_live_refs():
            if is_unset(ref) and (name := get_carried_name(ref)) in recurrences:
                column = self.code.data.computed.add_column(
                    f"{name}_PREVIOUS", self._inline_value(ref)
                )
                self.code.replace_refs({ref: column})
                self._require_value(column, name)
        for version, column in list(self.columns.items()):
            self._require_value(column, strip_version(version))
        for version in self.original:
            name = strip_version(version)
            is_final = self.code.variables.get(name) == Ref("definition", version)
            if is_final and name in names and name not in recurrences:
                self._translate_held_variable(name, version)

    def _collect_live_refs(self) -> dict[Ref, None]:
        return self.code.collect_refs(*self.dynamics, self.observation)

    def _is_updated_once_per_record(self, name: str) -> bool:
        code = self.code
        records = code.assigning_records.get(name, set())
        if not records or not records <= {"PK", "ERROR", "PRED"} or code.is_single_subject:
            return False
        has_extra_calls = "PK" in records and "MTIME" in code.control.get_text("PK")
        return all(code.protocols[record] == -1 for record in records) and not has_extra_calls

    def _is_fixed_by_data(self, name: str) -> bool:
        return self._has_only_data_leaves([Ref("constant", f"unset {name}")], set())

    def _has_only_data_leaves(self, refs: Iterable[Ref], visited: set[str]) -> bool:
        """Whether `refs` are columns, or carried variables that depend only on columns."""
        for ref in refs:
            if not is_unset(ref):
                if ref.kind not in ("column", "definition"):
                    return False
            elif (name := get_carried_name(ref)) not in visited:
                visited.add(name)
                if not self._is_updated_once_per_record(name):
                    return False
                final = self.code.variables[name]
                leaves = tree.collect_references([final], self.original.__getitem__)
                if not self._has_only_data_leaves(leaves, visited):
                    return False
        return True

    def _compute_definition(self, ref: Expr) -> Ref:
        """Return a column that holds the value of a definition."""
        while isinstance(ref, Ref) and ref.kind == "definition" and ref.name not in self.columns:
            value = self.original[ref.name]
            if isinstance(value, Ref) and not is_unset(value) and value.name != "DV":
                ref = value
                continue
            column = self.code.data.computed.add_column(strip_version(ref.name), None)
            self.columns[ref.name] = column
            self.code.data.computed.exprs[column.name] = self._inline_value(value)
        assert isinstance(ref, Ref)
        if ref == FIRST_RECORD:
            return self.code.data.computed.first_record_column
        return self.columns.get(ref.name, ref)

    def _inline_value(self, expr: Expr) -> Expr:
        def inline_ref(part: Expr) -> Expr | None:
            if is_unset(part):
                final = self.code.variables[get_carried_name(part)]
                return make_previous_ref(self._compute_definition(final).name)
            if isinstance(part, Ref) and part.kind == "definition":
                return self.columns.get(part.name) or self._inline_value(self.original[part.name])
            return self.code.data.build_dv() if part == Ref("column", "DV") else None

        return rewrite_tree(expr, inline_ref)

    def _require_value(self, column: Ref, name: str) -> None:
        """A column is missing where NONMEM holds the previous subject's value."""
        code = self.code
        if code.data.cells is None or column not in self._collect_live_refs():
            return
        observed = column not in code.collect_refs(*self.dynamics)
        if not np.isnan(code.data.evaluate_rows(column, observed=observed)).any():
            return
        roots = tree.sum_terms([*self.dynamics, self.observation])
        guarded = fold_call(
            "if", code.inline_refs(code.build_read_condition(roots, column)), column, ZERO
        )
        if np.isnan(code.data.evaluate_rows(guarded, observed=observed)).any():
            cause = f"{name} is read before it is set for that subject, so it cannot be translated"
            hint = f"NONMEM reads the previous subject's value. Add IF (NEWIND.NE.2) {name} = 0."
            code.control.add_error(max(code.assigning_records[name]), name, cause, hint)
        else:
            code.replace_refs({column: code.data.computed.add_column(f"{name}_OR_0", guarded)})

    def _translate_held_variable(self, name: str, version: str) -> None:
        """X = f(parameters, columns) on some records is f of the columns of the latest of them."""
        code = self.code
        value, is_assigned = self._split_assignment(Ref("definition", version), name)
        if value is None or is_assigned == ONE:
            return
        leaves = code.collect_refs(value)
        if any(ref.kind in ("state", "time", "constant") for ref in leaves):
            return
        is_assigned = code.inline_refs(is_assigned)
        if code.substitute_values(is_assigned, _FIRST_RECORD_VALUES) != ONE:
            is_missing = fold_call("and", FIRST_RECORD, make_call("not", is_assigned))
            if code.data.cells is not None and code.has_rows(is_missing, observed=False):
                return
            code.refuse_rows(is_missing, observed=False)
        replacements: dict[Expr, Expr] = {
            ref: code.data.hold_column(ref, is_assigned, name)
            for ref in leaves
            if ref.kind == "column"
        }
        code.definitions[version] = code.substitute_values(value, replacements)

    def _split_assignment(self, expr: Expr, name: str) -> tuple[Expr | None, Expr]:
        """Return the value of `expr` where it is not the carried `name`, and that condition."""
        match inner := self.code.resolve_ref(expr):
            case Ref() if is_unset(inner) and get_carried_name(inner) == name:
                return None, ZERO
            case Call("if", (condition, *sides)) if self.code.is_data_only(condition):
                (then, in_then), (other, in_other) = (
                    self._split_assignment(x, name) for x in sides
                )
                value = fold_call("if", condition, then, other) if then and other else then or other
                return value, select_condition(condition, in_then, in_other)
        return inner, ONE
