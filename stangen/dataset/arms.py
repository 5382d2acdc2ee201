"""Validates aggregate data, and repeats each arm's rows for its simulated subjects."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.dataset.cells import Column
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import ARM_SIZE, Records
from stangen.dataset.table import match_headers
from stangen.errors import DataError
from stangen.model.aggregate import (
    IS_VIRTUAL,
    add_virtual_subjects,
    get_score_column,
    has_known_moments,
)
from stangen.model.model import Model


def add_arm_sizes(model: Model, arms: Records) -> Records:
    """Return `arms` with the column ARM_SIZE, if each observed row is a usable mean."""
    if not (headers := match_headers("N", list(arms.table.columns))) or not arms.observed.any():
        raise DataError(f"{arms.source} needs rows with a mean in DV, and the arm's size in N.")
    sizes = Column.from_cells("N", arms.table[headers[0]]).numbers
    is_supported = np.array([has_known_moments(endpoint) for endpoint in model.endpoints])
    problems = {
        "DV must be the arm's mean, and valid for the endpoint. To skip the row, set MDV to 1.": (
            np.isnan(arms.dv) | arms.is_any_censored
        ),
        "N must be the number of subjects in the mean: an integer, 2 or more.": (
            ~(sizes >= 2) | (sizes % 1 > 0)
        ),
        "aggregate_data needs an endpoint with a normal or lognormal `error`, without `df` or "
        "`truncated`.": ~is_supported[arms.endpoint],
    }
    for cause, rows in problems.items():
        if (rows := rows & arms.observed).any():
            raise make_data_error(arms, rows, cause)
    return replace(arms, columns={**arms.columns, ARM_SIZE: sizes})


def repeat_arms(arms: Records, counts: Ints) -> tuple[Records, Ints]:
    """Return `counts[k]` subjects with the rows of arm k, and the source of each row."""
    arm = np.repeat(np.arange(len(counts)), counts)
    rows_by_arm = [np.flatnonzero(arms.subject == index) for index in range(len(counts))]
    rows = np.concatenate([rows_by_arm[index] for index in arm])
    subject = np.repeat(np.arange(len(arm)), np.bincount(arms.subject)[arm])
    ids = tuple(arms.subject_ids[index] for index in arm)
    return replace(arms.copy_rows(rows), subject=subject, subject_ids=ids), rows


def draw_scores(count: int, dimension: int, seed: int) -> Floats:
    """Return antithetic quasi-random normal scores, with exactly the mean 0 and covariance I.

    They give exact moments for a model that is linear in its random effects.
    """
    from scipy import special, stats

    if not dimension:
        return np.zeros((1, 0))
    half = max((count + 1) // 2, 2 * dimension)
    points = stats.qmc.Sobol(dimension, seed=seed).random_base2((half - 1).bit_length())[:half]
    points[:, 0] = (1 + points[:, 0]) / 2  # the mirror images fill the other half
    scores = special.ndtri(points.clip(1e-9, 1 - 1e-9))
    values, vectors = np.linalg.eigh(scores.T @ scores / half)
    scores = scores @ (vectors / np.sqrt(values)) @ vectors.T
    return np.r_[scores, -scores]


def append_virtual_subjects(
    model: Model, records: Records, factor: int = 1
) -> tuple[Model, Records]:
    """Return the model and records to sample. A `factor` gives more and other virtual subjects."""
    arms, names = records.arms, [effect.name for block in model.blocks for effect in block.effects]
    assert arms is not None and model.aggregate is not None
    scores = draw_scores(factor * model.aggregate.virtual_subjects, len(names), seed=factor)
    arm_count, real_count = len(arms.subject_ids), len(records.subject_ids)
    virtual, _ = repeat_arms(arms, np.full(arm_count, len(scores)))
    is_supported = np.array([has_known_moments(endpoint) for endpoint in model.endpoints])
    indices = len(model.endpoints) + np.cumsum(is_supported) - 1
    added = {IS_VIRTUAL.name: np.ones(len(virtual.time)), ARM_SIZE: virtual.columns[ARM_SIZE]}
    added |= dict(
        zip(map(get_score_column, names), scores[virtual.subject % len(scores)].T, strict=True)
    )
    virtual = replace(
        virtual,
        subject=virtual.subject + real_count,
        endpoint=np.where(virtual.observed, indices[virtual.endpoint], -1),
    )
    arrays: dict[str, Any] = {
        name: np.r_[array, getattr(virtual, name)]
        for name, array in vars(records).items()
        if isinstance(array, np.ndarray)
    }
    columns = {
        k: np.r_[v, virtual.columns[k]] for k, v in records.columns.items() if k in arms.columns
    }
    columns |= {name: np.r_[np.zeros(len(records.time)), values] for name, values in added.items()}
    owners = (np.arange(arm_count) % real_count).repeat(len(scores))
    return add_virtual_subjects(model), replace(
        records,
        **arrays,
        subject_ids=records.subject_ids + virtual.subject_ids,
        table=records.table.reset_index(drop=True).reindex(pd.RangeIndex(len(arrays["time"]))),
        columns=columns,
        owners=(*range(real_count), *owners.tolist()),
    )
