"""run.json is validated when a fit is opened."""

import json
import shutil

import pytest

import stangen
from stangen.errors import InputError
from stangen.fits.metadata import read_run_header
from tests.helpers.paths import DATA_DIRECTORY

FITS = DATA_DIRECTORY / "fits"


def copy_fit(tmp_path, changes, encoding="utf-8"):
    directory = shutil.copytree(FITS / "format_2", tmp_path / "fit")
    content = json.loads((directory / "run.json").read_bytes()) | changes
    (directory / "run.json").write_text(json.dumps(content), encoding=encoding)
    return directory


@pytest.mark.parametrize("directory", sorted(FITS.iterdir()), ids=lambda path: path.name)
def test_run_is_the_content_of_the_file(directory):
    assert stangen.open_fit(directory).run == json.loads((directory / "run.json").read_bytes())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chains": 0}, "chains: "),
        ({"converged": None}, "converged: "),
        ({"seconds": {"compile": 1, "total": 2}}, "seconds.sample: "),
        ({"settings": {"adapt_delta": 2}}, "adapt_delta must"),
    ],
)
def test_an_invalid_key_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"run.json is damaged: .*{message}"):
        stangen.open_fit(copy_fit(tmp_path, changes))


def test_a_later_format_is_recognized_but_not_opened(tmp_path):
    directory = copy_fit(tmp_path, {"format": 99, "seconds": "another type"})
    assert read_run_header(directory).format == 99
    with pytest.raises(InputError, match=r"has format 99.*Upgrade"):
        stangen.open_fit(directory)


def test_a_byte_order_mark_is_accepted(tmp_path):
    assert stangen.open_fit(copy_fit(tmp_path, {}, "utf-8-sig")).metadata.seed == 1
