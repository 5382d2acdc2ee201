"""$LEVEL, whose ETAs are shared by the subjects of a group."""

import re

import pandas as pd

from stangen.model.tree import Ref
from stangen.nonmem.dataset import Dataset
from stangen.nonmem.estimates import Estimates
from stangen.nonmem.replacements import parse_sequence

_LEVEL = re.compile(r"(\w+)\s*=?\s*\(([^)]*)\)")


def assign_groups(data: Dataset, estimates: Estimates) -> None:
    """Set the `group` of each $OMEGA block that $LEVEL names."""
    control, text = data.control, data.control.get_text("LEVEL")
    if remainder := _LEVEL.sub("", text).strip(" ,\t\r\n"):
        control.add_refusal("LEVEL", remainder.split()[0])
    inner_column = "ID"
    for label, members in _LEVEL.findall(text):
        numbers = set(parse_sequence(re.sub(r"\[.*?\]", ",", members)) or ())
        blocks = [block for block in estimates.omegas if numbers & {*block.copies[0]}]
        covered = {number for block in blocks for copy in block.copies for number in copy}
        has_copies = any(len(block.copies) > 1 for block in blocks)
        if not numbers or covered != numbers or has_copies or not data.is_usable(label):
            hint = "Name a column of $INPUT, and all the ETAs of $OMEGA blocks that have no SAME."
            control.add_refusal("LEVEL", label, hint)
            continue
        column = data.labels[label]
        if data.cells is not None and inner_column != "ID":
            inner, outer = (data.evaluate_rows(Ref("column", x)) for x in (inner_column, column))
            if pd.Series(outer).groupby(inner).nunique().max() > 1:
                hint = f"Give the groups of different {label} different values of {inner_column}."
                control.add_refusal("LEVEL", label, hint)
        inner_column = column
        for block in blocks:
            block.group = column
