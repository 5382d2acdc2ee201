"""The rows of time-to-event endpoints: events, and the end of each subject's follow-up."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.arrays import Ints, Mask
from stangen.dataset.doses import find_first_rows
from stangen.dataset.records import Items, Observations
from stangen.dataset.view import DatasetView


def find_last_of_subject(subject: Ints, rows: Mask) -> Mask:
    """Return a mask of each subject's last row among `rows`."""
    is_last = rows.copy()
    is_last[rows] = np.diff(subject[rows], append=-1) != 0
    return is_last


def select_event_rows(view: DatasetView, items: Items, observations: Observations) -> Observations:
    """Validate each hazard endpoint's rows, and keep only its events and last rows observed."""
    observed, is_first = observations.observed.copy(), find_first_rows(items.subject)
    for index, endpoint in enumerate(view.model.endpoints):
        if endpoint.events is None:
            continue
        name, rows = endpoint.name, observations.find_observed_rows(index)
        is_event, is_last = rows & (observations.dv == 1), find_last_of_subject(items.subject, rows)
        view.add_error(
            rows & ~is_event & (np.abs(observations.dv) > 0),
            f"DV of {name} must be 1 at an event, or 0 where there is none.",
            view.get_column("DV").text,
        )
        view.add_error(
            is_event & ~is_last & (not endpoint.events.is_repeated),
            f"Rows of {name} follow its event. Leave them out, or set events: repeated.",
        )
        view.add_error(
            (items.evid >= 3) & ~is_first,
            f"A reset would discard the hazard of {name} so far. Give each period its own ID.",
        )
        view.add_error(
            items.ss > 0,
            f"A steady state would replace the hazard of {name} so far. Give the doses with ADDL.",
        )
        if view.model.initial_time is None:
            start = pd.Series(items.time).groupby(items.subject).transform("first").to_numpy()
            view.add_error(
                (is_event | is_last) & (items.time == start) & (start != 0),
                f"The time at risk of {name} starts at the subject's first record, which is this "
                "one. Set initial_time: 0 in the spec, or add a row where follow-up starts.",
            )
        observed[rows & ~is_event & ~is_last] = False
    return replace(observations, observed=observed)
