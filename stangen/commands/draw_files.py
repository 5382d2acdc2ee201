"""Writes draws as NetCDF or Parquet."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stangen.commands.inputs import PathLike
from stangen.commands.outputs import validate_output_path, write_bytes
from stangen.errors import InputError
from stangen.fits.output_files import GENERATOR_TAG

if TYPE_CHECKING:
    import xarray as xr


def validate_draws_path(path: PathLike, inputs: Sequence[object]) -> None:
    if Path(path).suffix.lower() not in (".nc", ".parquet"):
        raise InputError(f"--save-draws writes .nc or .parquet, not {path}.")
    validate_output_path(path, inputs)


def write_draws(path: PathLike, draws: "xr.Dataset", inputs: Sequence[object]) -> None:
    """Parquet gets the long form, with a row for each combination of the dimensions."""
    if Path(path).suffix.lower() == ".nc":
        # A slash separates groups in HDF5, so it becomes the similar division slash.
        names = {
            x: str(x).replace("/", "\N{DIVISION SLASH}") for x in draws.variables if "/" in str(x)
        }
        dataset = draws.rename(names).assign_attrs(source=GENERATOR_TAG)
        content = bytes(dataset.to_netcdf(engine="h5netcdf"))
    else:
        frame = draws.to_dataframe().reset_index()
        frame.attrs["source"] = GENERATOR_TAG
        frame.to_parquet(buffer := io.BytesIO(), index=False)
        content = buffer.getvalue()
    write_bytes(path, content, inputs)
