"""Categorical columns: cells that would silently fall into the reference level."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import Mask
from stangen.dataset.cells import parse_number
from stangen.dataset.covariates import list_all_exprs, list_occasion_columns, list_prediction_exprs
from stangen.dataset.records import Records
from stangen.dataset.view import ITEMS, DatasetView, find_compared_labels, walk_subtrees
from stangen.model.dose_history import list_computed_columns
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Number, Ref

MAX_LEVELS_SHOWN = 20
MIN_TYPO_WORD_LENGTH = 4  # shorter words are codes, such as PM and EM, or Cohort A and Cohort B
MIN_IGNORE_SIMILARITY = 0.6
UNDECODED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")
# Signs, comparisons and punctuation between digits distinguish levels: ADA+ and ADA-, 1.5 and 15.
_SIGNIFICANT = re.compile(r"[^\W_]|[+<>=≤≥%]|(?<=\d)\S(?=\d)|-(?![^\W\d])")
# What a paste adds to a cell: HTML tags and entities, terminal colours, and text after a break.
_PASTE_ARTIFACT = re.compile(r"</?[A-Za-z][^<>]*>|&nbsp;|\x1b\[[\d;]*m|[\t\r\n].*", re.DOTALL)
_WORD = re.compile(r"[A-Z]?[a-z]+|[^\W\d_]+|\d+|[+<>=≤≥%]")


def _strip_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", re.sub("[\u2010-\u2015\u2212]", "-", text))
    return "".join(char for char in decomposed if not unicodedata.combining(char))


def normalize_label(text: str) -> str:
    """The key shared by spellings that differ in case, punctuation, accents or number format."""
    if not np.isnan(number := parse_number(text)):
        return repr(number)
    plain_text = _strip_accents(_PASTE_ARTIFACT.sub("", text))
    return "".join(_SIGNIFICANT.findall(plain_text.casefold())) or text


def _is_one_edit_apart(first: str, second: str) -> bool:
    """One insertion, deletion, substitution or adjacent transposition."""
    for _ in range(2):  # the common prefix, then the common suffix
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        first, second = first[length:][::-1], second[length:][::-1]
    return max(len(first), len(second)) <= 1 or (len(first) == 2 and first == second[::-1])


def _is_probable_typo(label: str, cell: str, is_ignore_label: bool) -> bool:
    """An `ignore` label is expected to occur, so a weaker resemblance counts for it."""
    label_words, cell_words = (
        [word.casefold() for word in _WORD.findall(_strip_accents(text))] for text in (label, cell)
    )
    if len(label_words) != len(cell_words):
        shorter, longer = sorted((set(label_words), set(cell_words)), key=len)
        return is_ignore_label and bool(shorter) and shorter <= longer
    pairs = [pair for pair in zip(label_words, cell_words, strict=True) if pair[0] != pair[1]]
    return bool(pairs) and all(_is_misspelt_word(*pair, is_ignore_label) for pair in pairs)


def _is_misspelt_word(first: str, second: str, is_ignore_label: bool) -> bool:
    if max(len(first), len(second)) < MIN_TYPO_WORD_LENGTH or not first.isalpha():
        return False
    is_similar = difflib.SequenceMatcher(None, first, second).ratio() >= MIN_IGNORE_SIMILARITY
    return _is_one_edit_apart(first, second) or (is_ignore_label and is_similar)


def check_labels(
    view: DatasetView, exprs: list[Expr], *, must_occur: bool = False, is_ignore: bool = False
) -> None:
    """Refuse cells that may be another spelling of a label that `exprs` compares them with."""
    if view.is_stored:
        return
    model = view.model
    spec_labels = find_compared_labels(model, list_all_exprs(model))
    for name, labels in find_compared_labels(model, exprs).items():
        column = view.get_column(name)
        levels = [level for level in pd.unique(column.text) if level]
        other_levels = [level for level in levels if level not in spec_labels[name]]
        keys = {normalize_label(label) for label in labels}
        undecoded = [level for level in other_levels if UNDECODED_BYTE.search(level)]
        variants = [level for level in other_levels if normalize_label(level) in keys]
        causes = {
            f"{column.header} is not UTF-8 text, so it cannot be compared with a label. Save the "
            "file as UTF-8, or set data.encoding, as in data: {encoding: cp1252}.": undecoded,
            f"{column.header} differs only in letter case, punctuation, number format or Unicode "
            f"form from a label in the spec ({', '.join(sorted(labels))}). "
            "Spell them alike.": variants,
        }
        for label in sorted(labels - set(levels)):
            cause = f'{column.header} never holds the label "{label}"'
            cause += " that the spec compares it with"
            if must_occur:
                view.errors.messages.append(f"{cause}. It holds {format_levels(levels)}.")
            elif not (undecoded or variants or name == "ID" or name in model.data.unused):
                causes[
                    f"{cause}, but holds a similar one. Correct the spelling or remove the "
                    f"comparison; if the labels are distinct, set data: {{unused: [{name}]}}."
                ] = [level for level in other_levels if _is_probable_typo(label, level, is_ignore)]
            if is_ignore:
                view.notes.append(f'No row has the {column.header} "{label}" that ignore names.')
        for cause, cells in causes.items():
            view.add_error(pd.Index(column.text).isin(cells), cause, column.text)


def find_categorical_columns(model: Model, exprs: list[Expr]) -> dict[str, set[Any]]:
    """The columns used only in == and != tests, each with the labels or codes it is tested for."""
    codes: dict[str, list[float]] = {}
    references = []
    for node in walk_subtrees(model, exprs):
        match node:
            case Ref("column", name):
                references.append(name)
            case Call(
                "==" | "!=",
                (Ref("column", name), Number(code)) | (Number(code), Ref("column", name)),
            ):
                codes.setdefault(name, []).append(code)
    coded = {name: set(x) for name, x in codes.items() if len(x) == references.count(name)}
    return {**coded, **find_compared_labels(model, exprs)}


def find_categorical_covariates(model: Model) -> dict[str, set[Any]]:
    """Exclude items and occasion columns, which may take any value in new data."""
    excluded = {*ITEMS, *list_computed_columns(model), *list_occasion_columns(model)}
    columns = find_categorical_columns(model, list_prediction_exprs(model))
    return {name: values for name, values in columns.items() if name not in excluded}


def check_fitted_levels(view: DatasetView, fitted: Records, used_rows: dict[str, Mask]) -> None:
    """Refuse a level of new data about which the fit has no information."""
    for name, compared in find_categorical_covariates(view.model).items():
        column, fitted_values = view.get_column(name), fitted.columns[name]
        levels = {*pd.Series(fitted_values).dropna().unique(), *compared} - {""}
        values = column.numbers if fitted_values.dtype.kind == "f" else column.text
        is_unseen = ~pd.Index(values).isin(levels) & ~column.missing & pd.notna(values)
        view.add_error(
            is_unseen & used_rows.get(name, False),
            f"{column.header} holds a level that the fitted data never held, which would count as "
            f"the reference level. Use one of {format_levels(sorted(levels))}, or refit with it.",
            column.text,
        )


def check_category_levels(view: DatasetView, used_rows: dict[str, Mask]) -> None:
    for name, levels in view.model.category_levels.items():
        column = view.get_column(name)
        values = column.text if isinstance(levels[0], str) else column.numbers
        view.add_error(
            ~pd.Index(values).isin(levels) & ~column.missing & used_rows.get(name, False),
            f"{column.header} holds a level that its categorical effect does not list, which would "
            f"count as the reference level. Add it to levels, or use {format_levels(levels)}.",
            column.text,
        )


def format_level(level: object) -> str:
    return f"{level:.15g}" if isinstance(level, float) else str(level)


def format_levels(levels: Iterable[object]) -> str:
    return ", ".join(map(format_level, list(levels)[:MAX_LEVELS_SHOWN]))
