"""Draws round-trip through Stan CSV files."""

import numpy as np
import pytest

from stangen.runtime.cmdstan.files import read_stan_csv, write_draws


@pytest.mark.parametrize("shape", [(1, 2, 3), (7, 2, 3), (600, 50, 40)])
def test_written_draws_keep_every_bit(tmp_path, shape):
    rng = np.random.default_rng(0)
    z = rng.normal(size=shape) * 10.0 ** rng.integers(-300, 300, shape)
    integers = np.arange(len(z), dtype=float)
    write_draws(tmp_path / "at.csv", {"integers": integers, "z": z}, ["integers", "z"])

    by_numpy = np.loadtxt(tmp_path / "at.csv", delimiter=",", skiprows=1, ndmin=2)
    np.testing.assert_array_equal(by_numpy[:, :3], np.c_[integers, z[:, :2, 0]])
    np.testing.assert_array_equal(read_stan_csv(tmp_path / "at.csv").to_variables()["z"], z)
