"""The draws behind a table of predictions, as an xarray Dataset."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from stangen.arrays import Floats
from stangen.runtime.draws import concatenate_draws, count_draws

if TYPE_CHECKING:
    import xarray as xr


def build_row_draws(table: pd.DataFrame, batches: list[dict[str, Floats]]) -> "xr.Dataset":
    """Return each quantity as [draw, row]. The table's other columns are coordinates of `row`."""
    import xarray as xr

    samples = concatenate_draws(batches, axis=1)
    coords: dict[str, Any] = {"draw": np.arange(count_draws(samples)), "row": table.index}
    for header, cells in table.items():
        if header and not re.fullmatch(r".*_q[\d.]+|P\(.*\)", name := str(header)):
            is_taken = name in samples or name in coords
            coords[f"{name}_data" if is_taken else name] = ("row", cells.to_numpy())
    return xr.Dataset({name: (("draw", "row"), x) for name, x in samples.items()}, coords)
