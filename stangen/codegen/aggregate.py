"""The data and expressions of the likelihood of published arm means."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from stangen.codegen.data_variables import CodegenContext, ShardData
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.stan_ir.expression import StanExpression, build_call
from stangen.dataset.records import ARM_SIZE
from stangen.schedule.stan_types import COUNT, Index, Int, StanType, Vector

_VARIABLES: dict[str, tuple[StanType, str]] = {
    "n_virtual": (Int(lower=1), "virtual subjects for each published arm"),
    "n_arms": (COUNT, "published arms"),
    "n_means": (COUNT, "their means"),
    "n_virtual_rows": (COUNT, "n_virtual * n_means"),
    "arm_start": (Index("n_arms + 1", upper="n_means + 1"), "where each arm's means begin"),
    "arm_mean": (Vector("n_means"), ""),
    "arm_size": (Vector("n_means"), "the number of subjects in each mean"),
    "virtual_row": (Index("n_virtual_rows", upper="n_virtual_rows"), "mean by mean, its rows"),
}


@lru_cache(maxsize=64)
def _arrange_means(shard: ShardData) -> dict[str, Any]:
    records = shard.records
    assert records.arms is not None
    first = records.subject_count
    count = (len(records.subject_ids) - first) // len(records.arms.subject_ids)
    rows = shard.rows[records.subject[shard.rows] >= first]
    arm, member = np.divmod(records.subject[rows] - first, count)
    position = rows - np.searchsorted(records.subject, records.subject[rows])
    order = np.lexsort((member, position, arm))
    means, starts = rows[order[::count]], np.unique(arm[order[::count]], return_index=True)[1]
    values = count, len(starts), len(means), len(rows), np.append(starts, len(means))
    arrays = records.dv[means], records.columns[ARM_SIZE][means], order
    return dict(zip(_VARIABLES, (*values, *arrays), strict=True))


def emit_arm_likelihood(context: CodegenContext, endpoints: Sequence[EndpointEmitter]) -> list[str]:
    """Return the arguments of arm_means_lpdf; none if no endpoint has virtual subjects."""
    if not (virtual := [emitter for emitter in endpoints if emitter.variance]):
        return []
    for name, (stan_type, comment) in _VARIABLES.items():
        context.declare_data(name, stan_type, comment, lambda s, key=name: _arrange_means(s)[key])  # type: ignore[misc]

    def gather_rows(name: str) -> StanExpression:
        vectors = [getattr(emitter, name) for emitter in virtual]
        joined: StanExpression = reduce(lambda a, b: build_call("append_row", a, b), vectors)
        return joined[context["virtual_row"]]

    data = (context[name] for name in ("arm_size", "arm_start", "n_virtual"))
    return list(
        map(str, (context["arm_mean"], gather_rows("prediction"), gather_rows("variance"), *data))
    )
