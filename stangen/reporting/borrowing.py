"""What a fit borrowed from its joint prior, as sentences and tables."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from stangen.analysis.borrowing.assessment import Borrowing


def format_subjects(count: float) -> str:
    return f"{count:,.0f}" if np.isfinite(count) else "too many to measure"


def describe_borrowing(borrowing: Borrowing) -> str:
    prior = borrowing.prior
    source = f" from {prior.source_name}" if prior.source_name else ""
    source += f" ({prior.source_subjects:,} subjects)" if prior.source_subjects else ""
    source += f", at power {prior.power:g}," if prior.power < 1 else ""
    worth = f"is worth about {borrowing.subjects:,.0f} subjects of this study"
    if np.isinf(borrowing.subjects):
        worth = "outweighs this study by too much to state its worth in subjects"
    return (
        f"The joint prior{source} has a posterior weight of {borrowing.posterior_weight:.2f}, "
        f"from a prior weight of {prior.weight:g}, and {worth}."
    )


def describe_conflict(borrowing: Borrowing) -> tuple[bool, str]:
    """Return whether a conflict biases the estimates, and a sentence on it."""
    is_discarded = borrowing.posterior_weight < borrowing.prior.weight / 2
    if not (borrowing.conflicts or is_discarded):
        return False, "No borrowed quantity conflicts with the data."
    names = f" for {', '.join(borrowing.conflicts)}" if borrowing.conflicts else ""
    text = f"The data conflict with the joint prior{names}"
    if borrowing.posterior_weight < 0.5:
        return False, f"{text}, so the spec's own priors have largely replaced it there."
    hint = "Lower its `weight` or `power`, or leave these out of it with --parameters."
    return True, f"{text}, which pulls the estimates towards the earlier study. {hint}"


def format_borrowing_table(borrowing: Borrowing) -> pd.DataFrame:
    table = borrowing.table
    cells = {
        "Name": table.index,
        "Worth in subjects": table["subjects"].map(format_subjects),
        "Data minus prior, in SEs": table["conflict"].map("{:+.1f}".format),
        "Diagnosis": ["conflict" * (name in borrowing.conflicts) for name in table.index],
    }
    return pd.DataFrame(cells)


def format_tipping_table(borrowing: pd.DataFrame) -> pd.DataFrame:
    """Format the result of `tabulate_borrowing`, with a column for each fit."""
    rows = {
        "Joint prior: prior weight": borrowing["weight"].map("{:g}".format),
        "Joint prior: power": borrowing["power"].map("{:g}".format),
        "Joint prior: posterior weight": borrowing["posterior_weight"].map("{:.2f}".format),
        "Joint prior: worth in subjects": borrowing["subjects"].map(format_subjects),
    }
    return pd.DataFrame(rows).T


def describe_tipping_points(borrowing: pd.DataFrame, estimates: pd.DataFrame) -> Iterator[str]:
    """Name the adjacent weights between which a conclusion changes, at each power."""
    for _, fits in borrowing.groupby("power"):
        for first, second in itertools.pairwise(fits.index):
            weights = fits["weight"][[first, second]].tolist()
            prefix = f"Tipping point between the weights {weights[0]:g} and {weights[1]:g}:"
            if weights[0] == weights[1]:
                continue
            if fits["posterior_weight"][first] < 0.5 <= fits["posterior_weight"][second]:
                yield f"{prefix} the posterior weight of the joint prior passes 0.5."
            # 1 where both ends of an interval have one sign, and -1 where it includes 0.
            before, after = (
                np.sign(estimates[label].iloc[:, 1:].prod(axis=1, skipna=False))
                for label in (first, second)
            )
            for verb, is_changed in (("excludes", before < after), ("includes", before > after)):
                if names := ", ".join(estimates.index[is_changed & (before * after < 0)]):
                    yield f"{prefix} the interval of {names} now {verb} 0."
