"""Each fitted subject's posterior probability of each class of a mixture."""

import numpy as np
import pandas as pd

from stangen.fits.storage import Fit
from stangen.model.evaluate import evaluate_expression
from stangen.model.tree import Ref


def compute_class_memberships(fit: Fit) -> pd.DataFrame:
    """Return a row for each subject, by ID, and a column for each class; none without a mixture."""
    table = pd.DataFrame(index=list(fit.records.subject_ids))
    if (mixture := fit.model.mixture) is None:
        return table
    values = {Ref("population", k): v[:, None] for k, v in fit.get_population_draws().items()}
    values[Ref("effect", mixture.name)] = fit.get_effect_draws()[mixture.name]
    for label, name in zip(mixture.labels, mixture.indicators, strict=True):
        is_member = evaluate_expression(fit.model, Ref("definition", name), values)
        table[f"{mixture.name}_{label}_probability"] = np.mean(is_member, axis=0)
    return table
