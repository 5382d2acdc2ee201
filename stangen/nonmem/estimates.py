"""$THETA, $OMEGA and $SIGMA, and the records of $PRIOR that share their syntax."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stangen.arrays import Floats
from stangen.errors import InputError
from stangen.model.tree import Expr, Ref
from stangen.nonmem.control import ControlStream


@dataclass
class Estimate:
    value: float
    is_fixed: bool
    comment: str = ""
    lower: float = -math.inf
    upper: float = math.inf
    standard_error: float | None = None
    prior: str | None = None  # from $PRIOR; that of a variance applies to its square root


@dataclass
class CovarianceBlock:
    """A block of $OMEGA or $SIGMA. Each SAME adds a copy: more ETAs with the same covariance."""

    copies: list[range]
    entries: dict[tuple[int, int], Estimate] = field(default_factory=dict)  # the lower triangle
    inverse_wishart: tuple[float, Floats] | None = None  # from $PRIOR: Stan's df and scale matrix
    lkj_shape: float | None = None  # from $PRIOR, in place of the inverse Wishart
    group: str | None = None  # from $LEVEL: the column whose levels share these ETAs
    # In a factored block, ETA j is effect j plus loadings[j, k] times each earlier effect k.
    loadings: dict[tuple[int, int], Expr] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.copies[0])

    def build_matrix(self) -> Floats:
        matrix = np.zeros((self.size, self.size))
        for (i, j), entry in self.entries.items():
            matrix[i, j] = matrix[j, i] = entry.value
        return matrix

    def split_independent(self, positions: list[int]) -> list[list[int]]:
        """Group `positions` by their covariances. Zeros in a BLOCK stay zero."""
        groups: list[list[int]] = []
        for j in positions:
            linked = [group for group in groups if any(self.entries[j, i].value for i in group)]
            groups = [group for group in groups if group not in linked]
            groups.append(sorted([j, *(i for group in linked for i in group)]))
        return groups

    def find_correlated(self, position: int) -> list[int]:
        """The positions that are correlated with `position`, directly or through others."""
        return next(g for g in self.split_independent(list(range(self.size))) if position in g)

    def get_variance(self, position: int) -> Estimate:
        return self.entries[position, position]


def make_theta_ref(number: int) -> Ref:
    return Ref("population", f"THETA({number})")


def find_block(blocks: list[CovarianceBlock], number: int) -> tuple[CovarianceBlock, int] | None:
    """The block of an ETA or EPS, and its position there."""
    copies = ((block, copy) for block in blocks for copy in block.copies)
    return next(((block, copy.index(number)) for block, copy in copies if number in copy), None)


def list_comments(blocks: list[CovarianceBlock]) -> list[str]:
    """The comment of each ETA or EPS, in order."""
    copies = ((block, copy) for block in blocks for copy in block.copies)
    return [block.get_variance(i).comment for block, copy in copies for i in range(len(copy))]


class Estimates:
    def __init__(self, control: ControlStream) -> None:
        self.thetas = read_thetas(control, "THETA")
        self.omegas = read_blocks(control, "OMEGA")
        self.sigmas = read_blocks(control, "SIGMA")
        self.theta_correlations: dict[tuple[int, int], float] = {}  # of $PRIOR, by subscript

    def locate_sigma(self, number: int) -> tuple[CovarianceBlock, int]:
        location = find_block(self.sigmas, number)
        assert location is not None
        return location


@contextmanager
def _report_invalid_record(control: ControlStream, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Pharmpy has no common error for a bad record
        cause = f"${name} cannot be read: {error}"
        raise control.make_error(name, "", cause, "Correct the record.") from None


def _list_names(text: str) -> list[str]:
    """The labels of a record's NAMES option."""
    match = re.search(r"\bNAMES?\s*\(([^)]*)\)", text.upper())
    return re.findall(r"\w+", match[1]) if match else []


def list_labels(control: ControlStream, name: str) -> list[str]:
    """The labels by which code may refer to the elements of the `name` records."""
    labels = re.findall(r"(\w+)\s*=", control.get_text(name))
    return labels + [label for text in control.get_texts(name) for label in _list_names(text)]


def read_thetas(control: ControlStream, name: str) -> list[Estimate]:
    thetas: list[Estimate] = []
    with _report_invalid_record(control, name):
        for record, text in zip(control.get_records(name), control.get_texts(name), strict=True):
            parsed = _parse_thetas(control, record)
            for theta, label in zip(parsed, _list_names(text), strict=False):
                theta.comment = label
            thetas += parsed
    return thetas


def read_blocks(control: ControlStream, name: str) -> list[CovarianceBlock]:
    blocks: list[CovarianceBlock] = []
    labels = list_labels(control, name)
    with _report_invalid_record(control, name):
        for record, text in zip(control.get_records(name), control.get_texts(name), strict=True):
            count = len(blocks)
            _add_blocks(record, blocks)
            variances: list[Estimate] = []
            for block in blocks[count:]:
                variances += map(block.get_variance, range(block.size))
                for (row, _), entry in block.entries.items():
                    if entry.comment in labels:  # a label may precede its row
                        block.get_variance(row).comment = entry.comment
            for variance, label in zip(variances, _list_names(text), strict=False):
                variance.comment = label
    return blocks


def _parse_thetas(control: ControlStream, record: Any) -> list[Estimate]:
    for option in record.root.subtrees("option"):
        if not re.match(r"NOABORT|ABORT|NUM", str(option).strip()):
            control.add_refusal("THETA", str(option).strip())
    comments: list[str] = []
    for node in record.root.tree_walk():
        if node.rule == "theta":
            comments.append("")
        elif node.rule == "COMMENT" and comments and not comments[-1]:
            comments[-1] = str(node).strip("; \t\r\n")
    rows = zip(record.inits, record.fixs, comments, record.bounds, strict=True)
    return [
        Estimate(float(value), is_fixed or lower == upper, comment, float(lower), float(upper))
        for value, is_fixed, comment, (lower, upper) in rows
    ]


def _add_blocks(record: Any, blocks: list[CovarianceBlock]) -> None:
    def allocate_numbers(size: int) -> range:
        start = blocks[-1].copies[-1].stop if blocks else 1
        return range(start, start + size)

    if same := record.root.find("same"):
        for _ in range(int(str(same.find("size") or 1))):
            blocks[-1].copies.append(allocate_numbers(len(blocks[-1].copies[0])))
        return
    for labels, inits, is_fixed, _ in record.parse():
        size = math.isqrt(2 * len(inits))
        cells = [(i, j) for i in range(size) for j in range(i + 1)]
        entries = {
            cell: Estimate(float(value), is_fixed or value == 0, comment or "")
            for cell, value, comment in zip(cells, inits, labels, strict=True)
        }
        blocks.append(CovarianceBlock([allocate_numbers(size)], entries))
