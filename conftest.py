"""Configuration shared by tests/ and the docstring examples in stangen/."""

import os
import shutil

import pytest

import stangen

# Chains run in parallel, and BLAS threads would compete with them for cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

EXAMPLE_FIT_PATH = "fits/oral_one"


@pytest.fixture(scope="session")
def example_fit_directory(tmp_path_factory):
    """A short, unconverged fit of the library model oral_one."""
    directory = tmp_path_factory.mktemp("example_fit")
    spec = stangen.init("oral_one", directory)[0]
    return stangen.fit(spec, directory / EXAMPLE_FIT_PATH, chains=2, draws=100, seed=1).path


@pytest.fixture(autouse=True)
def doctest_directory(request):
    """Run each doctest in a new directory with oral_one, and with its fit if the test names it."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    source = "".join(example.source for example in request.node.dtest.examples)
    if "import_nonmem" in source:
        pytest.importorskip("pharmpy")
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    stangen.init("oral_one")
    if EXAMPLE_FIT_PATH in source:
        shutil.copytree(request.getfixturevalue("example_fit_directory"), EXAMPLE_FIT_PATH)
