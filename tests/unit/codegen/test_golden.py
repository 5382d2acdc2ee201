import subprocess

import pytest

import stangen
from scripts.refresh_golden import GENERATED, SPECS
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.spec.load import load_variants


@pytest.mark.parametrize("spec", SPECS, ids=lambda path: path.stem)
def test_every_variant_renders_to_its_golden_file(spec):
    for name, code in stangen.render(spec, all_variants=True).items():
        assert (GENERATED / name).read_bytes() == code.encode(), f"{name}: run `make golden`"


def test_every_golden_file_has_a_variant():
    expected = sorted(variant.name for spec in SPECS for variant in load_variants(spec))
    assert sorted(path.stem for path in GENERATED.glob("*.stan")) == expected


@pytest.mark.parametrize("program", sorted(GENERATED.glob("*.stan")), ids=lambda path: path.stem)
def test_golden_program_has_no_stanc_warnings(program, tmp_path):
    command = [find_toolchain().stanc, f"--o={tmp_path / 'model.hpp'}", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
