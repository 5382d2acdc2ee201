"""$INPUT and $DATA: the rows as NONMEM reads them, and the `data` entry that reads the same."""

import os
import re
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset import conventions
from stangen.dataset.computed import compute_columns, evaluate_with_missing
from stangen.dataset.missing import CONVENTIONAL_CODES
from stangen.dataset.table import normalize_header
from stangen.dataset.view import DOSE_ITEMS, ITEMS
from stangen.errors import DataError
from stangen.model import tree
from stangen.model.computed_columns import (
    FIRST_RECORD,
    list_source_columns,
)
from stangen.model.evaluate import compute_expression
from stangen.model.tree import ZERO, Call, Expr, Label, Number, Ref, make_call
from stangen.nonmem.computed import ComputedColumns
from stangen.nonmem.control import ControlStream, ParseTree
from stangen.nonmem.reserved import is_untranslated_item
from stangen.nonmem.syntax import DATA_OPTION, split_data_record
from stangen.nonmem.times import DATE_ORDERS

_DROP_KEYWORDS = ("DROP", "SKIP")
_PREDPP_ITEMS = ("EVID", "CMT", *DOSE_ITEMS)  # ordinary columns under $PRED
_IGNORED_OPTIONS = (
    *("WIDE", "NOWIDE", "REWIND", "NOREWIND", "NOOPEN", "LRECL", "BLANKOK", "CHECKOUT"),
    "PRED_IGNORE_DATA",
)
_OPERATORS = {
    **{"OP_EQ": "==", "OP_STR_EQ": "==", "OP_NE": "!=", "OP_STR_NE": "!="},
    **{"OP_LT": "<", "OP_LT_EQ": "<=", "OP_GT": ">", "OP_GT_EQ": ">="},
}
_NULLS = ("", ".")
_DEFAULTED_ITEMS = {"EVID", "MDV", *DOSE_ITEMS}


def _split_cells(line: str) -> list[str]:
    return re.split(r" *[,\t] *| +", line.strip(" \r\n"))


def _is_header(cells: list[str]) -> bool:
    """1.0E+00 and 1.0D+00 hold a letter, but are numbers."""
    return all(
        re.search("[A-Za-z]", re.sub(r"(?i)(?<=[\d.])[ED][-+]?\d+$", "", cell)) for cell in cells
    )


def _find_data_file(control_path: Path, name: str) -> Path:
    """The path is relative to the control stream, or to the subdirectory where bbr runs it."""
    path = control_path.parent / name
    nested = Path(os.path.normpath(control_path.with_suffix("") / name))
    if path.is_file():
        return path
    if name.startswith("../") and nested.is_file():
        return nested
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    matches = [other for other in siblings if other.name.casefold() == path.name.casefold()]
    return matches[0] if len(matches) == 1 else path  # Windows paths ignore case


class Dataset:
    def __init__(self, control: ControlStream) -> None:
        self.control = control
        self.names: list[str] = []  # of the file's columns, by position
        self.labels: dict[str, str] = {}  # column names by $INPUT label or synonym
        self.dropped: set[str] = set()
        self._read_input()
        (record,) = control.get_records("DATA")
        options = re.findall(DATA_OPTION, split_data_record(control.get_text("DATA"))[1])
        # By the first five letters of the key
        self.options = {"RECOR" if "REC" in key else key[:5]: value for key, value in options}
        self.computed = ComputedColumns(lambda: self.names)
        self._numbers: dict[str, Floats] = {}  # a cache, by column
        self._is_edited = False
        for option in record.root.subtrees("option"):
            if (key := str(option.leaf("KEY")).upper()) not in _IGNORED_OPTIONS:
                control.add_refusal("DATA", key)
        for rule in ("format", "ASTERISK"):
            if node := record.root.find(rule):
                control.add_refusal("DATA", str(node))
        self.path = _find_data_file(control.path, record.filename.replace("\\", "/"))
        self.header: list[str] = []
        self.comments: list[str] = []
        self.row_widths: set[int] = set()
        self.cells: pd.DataFrame | None = None  # None if the file is missing
        if self.path.is_file():
            markers = [str(option.subtree("char")) for option in record.root.subtrees("ignchar")]
            self._read_file([marker.strip("'\"") for marker in markers] or ["#"])
        elif items := [item for item in ITEMS if self.labels.get(item, item) != item]:
            cause = f"renaming {items[0]} needs a copy of the data, and {self.path} is missing"
            raise control.make_error("INPUT", items[0], cause, "Put the data file there.")
        elif options := [key for key, _ in options if key == "NULL" or "REC" in key]:
            cause = f"{options[0]} needs a copy of the data, and {self.path} is missing"
            control.add_error("DATA", options[0], cause, "Put the data file there.")
        self._is_retained: Mask = np.ones(0 if self.cells is None else len(self.cells), dtype=bool)
        self.ignore: Expr | None = None
        self._read_filters(record.root)
        self._apply_null_option()

    def _read_input(self) -> None:
        records = self.control.get_records("INPUT")
        options = [option for record in records for option in record.all_options]
        for position, option in enumerate(options, 1):
            words = [word for word in (option.key, option.value) if word]
            labels = [word for word in words if word not in _DROP_KEYWORDS]
            is_dropped = len(labels) < len(words)
            name = next((label for label in labels if label in ITEMS), "".join(labels[:1]))
            for label in labels:
                if not is_dropped and is_untranslated_item(label):
                    self.control.add_refusal("INPUT", label)
            is_ordinary = name in _PREDPP_ITEMS and "PRED" in self.control.texts
            is_repeated = sum(name in (other.key, other.value) for other in options) > 1
            if (
                is_ordinary
                or name in DATE_ORDERS
                or (is_dropped and (name in (*ITEMS, "") or is_repeated))
            ):
                name = f"{name or 'COLUMN'}_{position}"
            elif name in self.names:
                raise self.control.make_error("INPUT", name, f"{name} is listed twice", "Drop one.")
            self.names.append(name)
            if is_dropped:
                self.dropped.add(name)
            for label in labels:
                if not is_dropped or label not in self.labels:
                    self.labels[label] = name

    def _read_file(self, markers: list[str]) -> None:
        pattern = "|".join(r"\s*[A-Za-z@#]" if char == "@" else re.escape(char) for char in markers)
        try:
            text = self.path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from None
        rows: list[list[str]] = []
        width = len(self.names)
        for line in filter(str.strip, text.split("\n")):
            cells = _split_cells(line)
            is_comment = re.match(pattern, line)
            if not rows and not self.header and _is_header(cells):
                self.header = [cell.strip('"') for cell in cells]
            elif is_comment:
                self.comments.append(cells[0])
            else:
                self.row_widths.add(len(cells))
                rows.append((cells + ["."] * width)[:width])
        if label := self.options.get("RECOR"):
            label = "ID" if label in ("IR", "INDREC", "INDIVIDUALRECORD") else label
            if label in self.labels:  # the first run of equal values
                values = [row[self.names.index(self.labels[label])] for row in rows]
                count = next((i for i, x in enumerate(values) if x != values[0]), len(rows))
            else:
                count = self.read_integer_option("RECOR", 0)
            self._is_edited, rows = count < len(rows), rows[:count]
        if not rows:
            raise DataError(f"{self.path} holds no data records.")
        self.cells = pd.DataFrame(rows, columns=self.names, dtype=object)

    def read_integer_option(self, key: str, default: int) -> int:
        if not re.fullmatch(r"-?\d+", value := self.options.get(key, str(default))):
            cause = f"{value} in $DATA is not an integer"
            raise self.control.make_error("DATA", value, cause, "Correct it.")
        return int(value)

    def _apply_null_option(self) -> None:
        null = self.options.get("NULL", "0").strip("'\"")
        if self.cells is not None and null not in ("0", "."):
            if (
                re.search(r"(IGN|ACC)\w*[\s=]*\(", self.control.get_text("DATA"))
                or not null.isdigit()
            ):
                self.control.add_refusal("DATA", "NULL")
            self._set_cells(self.cells.mask(self.cells.isin(_NULLS), null))

    def _resolve_null_filters(self) -> None:
        """A spec's comparison with an empty cell is false, where NM-TRAN's reads it as 0."""
        if self.cells is None or self.ignore is None:
            return
        cells = self.cells
        values: dict[Ref, Floats] = {}

        def bind_operand(part: Expr) -> Expr | None:
            match part:
                case Call(_, (_, Label())) | Ref():
                    values[ref := Ref("column", str(len(values)))] = self._evaluate_all_rows(part)
                    if isinstance(part, Ref) and part.name in {*self.names} - _DEFAULTED_ITEMS:
                        values[ref] = np.where(cells[part.name].isin(_NULLS), np.nan, values[ref])
                    return ref
            return None

        decisions = evaluate_with_missing(
            tree.rewrite_tree(self.ignore, bind_operand), values.__getitem__
        )
        if (np.isnan(decisions) & ~self._is_retained).any():
            self._drop_ignored_rows()

    def _set_cells(self, cells: pd.DataFrame) -> None:
        self.cells, self.names, self._is_edited = cells, list(cells.columns), True
        self._numbers.clear()

    def _drop_ignored_rows(self) -> None:
        assert self.cells is not None
        self._set_cells(self.cells[self._is_retained].reset_index(drop=True))
        self._is_retained, self.ignore = np.ones(len(self.cells), dtype=bool), None

    def get_cells(self, name: str) -> "pd.Series[str]":
        """The text of a column on the retained rows."""
        assert self.cells is not None
        return self.cells[name][self._is_retained]

    def replace_column(self, name: str, values: Floats) -> None:
        """Set a column on the retained rows, so that the spec needs a copy of the data."""
        if self.ignore and Ref("column", name) in tree.iter_references(self.ignore):
            self._drop_ignored_rows()
        assert self.cells is not None
        column = self.cells.get(name, pd.Series(".", self.cells.index, dtype=object)).copy()
        column[self._is_retained] = np.char.mod("%.15g", values)
        self._set_cells(self.cells.assign(**{name: column}))

    def demote_item(self, name: str, value: float) -> None:
        """Set the item `name` to a constant. The code reads its values from an ordinary column."""
        assert self.cells is not None
        if name in self.names:
            ordinary_name = f"{name}_{self.names.index(name) + 1}"
            self._set_cells(self.cells.assign(**{ordinary_name: self.cells[name]}))
            self.labels |= {key: ordinary_name for key, x in self.labels.items() if x == name}
        self.replace_column(name, np.full(self._is_retained.sum(), value))

    def hold_column(self, column: Ref, condition: Expr, suffix: str) -> Ref:
        value = self.build_dv() if column.name == "DV" else column
        return self.computed.hold_value(f"{column.name}_{suffix}", value, condition)

    def build_dv(self) -> Expr:
        """DV on every record, with a null as 0."""
        dv = Ref("column", "DV")
        if self.cells is not None and "DV" in self.names:
            is_null, values = self.get_cells("DV").isin(_NULLS), self.evaluate_rows(dv)
            is_other = ~self._find_observations()[self._is_retained]
            if not (is_null & is_other).any():
                return dv
            if values[is_other].any():
                self.replace_column("DV", values)
                return dv
        return make_call("if", make_call("==", Ref("column", "MDV"), ZERO), dv, ZERO)

    def is_usable(self, label: str) -> bool:
        return label in self.labels and self.labels[label] not in self.dropped

    def _parse_numbers(self, name: str) -> Floats:
        """NaN where a cell holds text."""
        assert self.cells is not None
        if name not in self._numbers:
            codes, unique = pd.factorize(self.cells[name])
            cells = pd.Series(unique).mask(unique.isin(_NULLS), "0")
            self._numbers[name] = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float)[codes]
        return self._numbers[name]

    def _read_filters(self, root: ParseTree) -> None:
        for rule in ("ignore", "accept"):
            filters = [node for option in root.subtrees(rule) for node in option.subtrees("filter")]
            if tests := [self._translate_filter(node) for node in filters]:
                disjunction = reduce(lambda left, right: make_call("or", left, right), tests)
                self.ignore_rows(disjunction if rule == "ignore" else make_call("not", disjunction))

    def ignore_rows(self, condition: Expr) -> None:
        self.ignore = make_call("or", self.ignore, condition) if self.ignore else condition
        if self.cells is not None:
            self._is_retained = self._evaluate_all_rows(self.ignore) == 0
            if not self._is_retained.any():
                raise DataError(f"The control stream ignores every record of {self.path}.")
            self._resolve_null_filters()

    def _translate_filter(self, test: ParseTree) -> Expr:
        label = str(test.leaf("COLUMN")).upper()
        if label not in self.labels:
            cause = f"{label} is not in $INPUT"
            raise self.control.make_error("DATA", label, cause, "Correct the name.")
        name, tokens = self.labels[label], list(test.tokens)
        rule = next((token.rule for token in tokens if token.rule in _OPERATORS), "OP_STR_EQ")
        text = str(next(token for token in tokens if "EXPR" in token.rule)).strip("'\"")
        number = float(pd.to_numeric(text, errors="coerce"))
        is_text = bool(np.isnan(number))
        if "STR" in rule and self.cells is not None:  # .EQ. compares text, so 1.0 is not 1
            numbers = self._parse_numbers(name)
            differs = (numbers == number) != (self.cells[name] == text)
            is_text = is_text or bool(np.isnan(numbers).any() or differs.any())
        if is_text and "STR" not in rule:
            self.control.add_refusal("DATA", str(test))
        operand = Label(text) if is_text else Number(number)
        return make_call(_OPERATORS[rule], Ref("column", name), operand)

    def _evaluate_all_rows(self, expr: Expr) -> Floats:
        assert self.cells is not None
        match expr:
            case Call(operator, (Ref(_, name), Label(text))):
                return np.asarray((self.cells[name] == text) == (operator == "=="), dtype=float)
            case Call("or" | "not" as operator, arguments):
                operands = map(self._evaluate_all_rows, arguments)
                values = {Ref("column", str(i)): operand for i, operand in enumerate(operands)}
                return compute_expression(Call(operator, tuple(values)), values.__getitem__)
        result = compute_expression(expr, lambda ref: self._get_column(ref.name))
        return np.broadcast_to(result, len(self.cells))

    def _get_column(self, name: str) -> Floats:
        """NM-TRAN adds EVID and MDV where the data lack them."""
        if name in self.names:
            return self._parse_numbers(name)
        if name in self.computed.exprs or name == FIRST_RECORD.name:
            return self._compute_column(name)
        if name == "EVID":
            is_dose = np.any([self._get_column(item) for item in ("AMT", "RATE", "SS")], axis=0)
            mdv = self._get_column("MDV") if "MDV" in self.names else 0.0
            return np.where(is_dose, 1.0, 2 * mdv)
        if name == "MDV":
            return np.asarray(self._get_column("EVID") != 0, dtype=float)
        return np.zeros(len(self._is_retained))

    def _compute_column(self, name: str) -> Floats:
        computed = self.computed.select_columns([name]) or {name: FIRST_RECORD}
        sources = {x: self._get_column(x)[self._is_retained] for x in list_source_columns(computed)}
        values = np.full(len(self._is_retained), np.nan)
        values[self._is_retained] = compute_columns(computed, sources, self._index_subjects())[name]
        return values

    def _index_subjects(self) -> Ints:
        """A subject starts wherever ID changes."""
        ids = self._get_column("ID")[self._is_retained]
        return np.cumsum(np.diff(ids, prepend=np.nan) != 0) - 1

    def count_records(self) -> dict[str, int]:
        """The counts that NONMEM would report."""
        subject_count, observation_count = (
            self._index_subjects()[-1] + 1,
            self._find_observations().sum(),
        )
        return {"subjects": int(subject_count), "observations": int(observation_count)}

    def is_time_varying(self, name: str) -> bool:
        """Whether the column may change within a subject."""
        if self.cells is None:
            return True
        is_changed = np.diff(self.evaluate_rows(Ref("column", name))) != 0
        return bool((is_changed & (np.diff(self._index_subjects()) == 0)).any())

    def _find_observations(self) -> Mask:
        is_observed: Mask = (self._get_column("EVID") == 0) & (self._get_column("MDV") == 0)
        return self._is_retained & is_observed

    def evaluate_rows(self, expr: Expr, *, observed: bool = False) -> Floats:
        """Evaluate `expr` on the retained rows, or with `observed` on their observations."""
        rows = self._find_observations() if observed else self._is_retained
        return self._evaluate_all_rows(expr)[rows]

    def compute_null_dv_fraction(self) -> float:
        """The fraction of observation records with a null DV: 1 in a design."""
        if self.cells is None or "DV" not in self.names:
            return 0.0
        is_null = self.cells["DV"][self._find_observations()].isin(_NULLS)
        return float(is_null.sum() / max(len(is_null), 1))

    def _is_readable_by_header(self) -> bool:
        """Whether stangen finds the same rows and items in the file by its header."""
        keys = [normalize_header(header).upper() for header in self.header]
        if len(keys) < len(self.names) or len(set(keys)) < len(keys) or self.cells is None:
            return False
        # NONMEM reads by position, so a header of another width says nothing of the columns.
        if self.row_widths - {len(keys)} or "DATE" in keys:
            return False
        by_position = dict(zip(keys, self.names, strict=False))
        if "TIME" not in self.names or any(key in ITEMS and key not in self.names for key in keys):
            return False
        if "C" in keys[1:] or (keys[0] == "C") != (self.names[0] == "C"):
            return False
        markers = ("#", "C", "c") if "C" in by_position else ("#",)
        is_comment = self.cells[self.names[0]].str.startswith(markers).to_numpy(dtype=bool)
        has_known_comments = all(comment.startswith(markers) for comment in self.comments)
        return has_known_comments and not (is_comment & self._is_retained).any()

    def _relabel_reused_ids(self) -> "pd.Series[str] | None":
        """A subject starts wherever ID changes, so the second run of ID 1 becomes 1_2."""
        if self.cells is None or "ID" not in self.names:
            return None
        ids = pd.Series(self._parse_numbers("ID"))[self._is_retained]
        run_numbers = (ids != ids.shift()).groupby(ids).cumsum()
        repeats = run_numbers[run_numbers > 1].astype(int)
        if repeats.empty:
            return None
        labels = self.cells["ID"].copy()
        labels[repeats.index] += "_" + repeats.astype(str)
        return labels

    def find_unused(self, headers: list[str], inputs: set[str], selectors: set[str]) -> list[str]:
        """The conventional columns among `headers` that mean nothing to NONMEM.

        `inputs` are the columns that the model reads, and `selectors` those of its endpoints.
        """
        unread = set(conventions.DOSE_AND_CENSORING_COLUMNS) - inputs
        unread |= set(conventions.ENDPOINT_COLUMNS) - selectors
        if self.cells is not None:
            observed_cmt = self.evaluate_rows(Ref("column", "CMT"), observed=True)
            if len(set(observed_cmt) - {0}) <= 1:
                unread.discard("CMT")
        return sorted(unread & {normalize_header(header).upper() for header in headers})

    def has_missing_codes(self, names: list[str]) -> bool:
        """Whether these columns hold a code such as -99, which NONMEM reads as a number."""
        return self.cells is not None and any(
            np.isin(self._parse_numbers(name), CONVENTIONAL_CODES).any()
            for name in set(names) & set(self.names)
        )

    def build_spec_entry(self, inputs: list[str]) -> tuple[dict[str, Any], pd.DataFrame | None]:
        """The keys of `data` other than `file`, and a copy of the data if one is required."""
        entry: dict[str, Any] = {}
        if self.cells is None:
            return entry, None
        copy = None
        subject_ids = None if "ID" in inputs else self._relabel_reused_ids()
        if subject_ids is None and not self._is_edited and self._is_readable_by_header():
            entry["columns"] = {
                name: header
                for name, header in zip(self.names, self.header, strict=False)
                if name in (*ITEMS, *inputs) and normalize_header(header).upper() != name
            }
        else:
            copy = self.cells.rename(columns={} if "C" in inputs else {"C": "C_1"})
            if subject_ids is not None:
                copy = copy.assign(ID=subject_ids)
            if "TIME" not in self.names:  # $PRED needs none
                copy = copy.assign(TIME=0)
        retained = self.cells[self._is_retained]
        covariates = [name for name in inputs if name in self.names and name not in (*ITEMS, "C")]
        entry["fill"] = {name: 0 for name in covariates if retained[name].isin(_NULLS).any()}
        return {key: value for key, value in entry.items() if value}, copy
