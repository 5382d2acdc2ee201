"""Random specs as Torsten and threaded programs: stanc accepts each, and its data are complete."""

import json
import subprocess
from dataclasses import replace

import pytest

from stangen.codegen.program import generate_program
from stangen.errors import InputError
from stangen.model.lowering.passes import lower_spec
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.spec.load import load_spec
from tests.helpers.torsten_signatures import add_torsten_declarations
from tests.integration.test_fuzz import SEEDS, generate_records, generate_spec


@pytest.mark.parametrize(
    ("target", "threading", "seed_group"),
    [("torsten", False, 0), ("torsten", True, 1), ("stan", True, 2)],
)
def test_random_specs_pass_stanc_with_complete_data(target, threading, seed_group, tmp_path):
    seeds = [seed for seed in SEEDS if seed // 3 % 3 == seed_group]
    accepted = [is_accepted(seed, target, threading, tmp_path) for seed in seeds]
    assert sum(accepted) >= len(seeds) / 2


def is_accepted(seed, target, threading, tmp_path):
    try:
        model = replace(
            lower_spec(load_spec(generate_spec(seed))), target=target, threading=threading
        )
        records = generate_records(model, seed)
        program = generate_program(model, records)
        data = program.build_stan_data(records, shards=2)
    except InputError:
        return False
    (tmp_path / "model.stan").write_text(add_torsten_declarations(program.code))
    command = [find_toolchain().stanc, "--allow-undefined", "--info", tmp_path / "model.stan"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, (seed, result.stderr)
    assert json.loads(result.stdout)["inputs"].keys() == data.keys(), seed
    return True
