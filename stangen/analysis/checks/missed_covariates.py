"""Data columns that are associated with what the model leaves unexplained."""

from typing import NamedTuple

import pandas as pd
from scipy import stats

from stangen.analysis.columns import MAX_CATEGORICAL_LEVELS

FALSE_POSITIVE_RATE = 0.01  # over all pairs of a column and a response
_MIN_SUBJECTS = 8


class Association(NamedTuple):
    covariate: str
    response: str
    explained: float  # the fraction of the variance of the response's ranks
    p_value: float


def measure_associations(
    covariates: pd.DataFrame, responses: dict[str, "pd.Series[float]"]
) -> list[Association]:
    """Return a rank test of each pair, the most significant first. Both are indexed by subject."""
    associations = []
    for response, values in responses.items():
        by_subject = values.groupby(level=0).mean()
        for name in covariates:
            x = covariates[name].reindex(by_subject.index).dropna()
            y = by_subject[x.index].rank()
            if len(x) < _MIN_SUBJECTS or (count := x.nunique()) < 2 or y.nunique() < 2:
                continue
            if count <= min(MAX_CATEGORICAL_LEVELS, len(x) - 2):
                explained, df = y.groupby(x).transform("mean").var() / y.var(), count - 1
            else:
                explained, df = y.corr(x.rank()) ** 2, 1
            p_value = stats.beta.sf(explained, df / 2, (len(x) - 1 - df) / 2)  # the F test
            associations.append(Association(str(name), response, explained, float(p_value)))
    return sorted(associations, key=lambda association: association.p_value)


def select_significant(associations: list[Association]) -> list[Association]:
    return [x for x in associations if x.p_value * len(associations) <= FALSE_POSITIVE_RATE]
