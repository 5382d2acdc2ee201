"""Runs a test on each runtime. CmdStan compiles, so only `make validate` includes it."""

import pytest

parametrize_runtimes = pytest.mark.parametrize(
    "runtime", ["stanli", pytest.param("cmdstan", marks=pytest.mark.validation)]
)
