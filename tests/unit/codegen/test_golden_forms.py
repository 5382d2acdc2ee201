"""The golden Torsten and threaded programs."""

import subprocess

import pytest

from scripts.refresh_golden import GENERATED, render_other_forms
from stangen.runtime.cmdstan.toolchain import find_toolchain
from tests.helpers.torsten_signatures import add_torsten_declarations


def test_torsten_and_threaded_programs_match_golden_files():
    for directory, expected in render_other_forms().items():
        saved = {path.name: path.read_bytes().decode() for path in directory.iterdir()}
        assert saved == expected, f"{directory.name}: run `make golden`"


@pytest.mark.parametrize(
    "program", sorted(GENERATED.glob("*/*.stan")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_stanc_accepts_golden_program_with_torsten_signatures(program, tmp_path):
    (tmp_path / "model.stan").write_bytes(
        add_torsten_declarations(program.read_bytes().decode()).encode()
    )
    command = [find_toolchain().stanc, "--allow-undefined", tmp_path / "model.stan"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
