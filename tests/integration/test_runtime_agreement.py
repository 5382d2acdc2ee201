"""stanli and CmdStan compute the same log density and gradient for each golden program."""

import numpy as np
import pytest

from scripts.refresh_golden import SPECS
from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.model.lowering.passes import lower_spec
from stangen.runtime.cmdstan.executable import compile_executable
from stangen.runtime.stanli.executable import translate_executable
from stangen.schedule.delays import INITIAL_LIMITS, find_longest_delays
from stangen.schedule.shards import compute_shard_count
from stangen.spec.load import load_spec, load_variants
from tests.helpers.densities import EXAMPLES, draw_test_points

# Each program costs a C++ compile, so the default run has only these.
DEFAULT_NAMES = ["oral_two"]
UNSTABLE_NAMES = ["michaelis_menten", "target_mediated"]


def list_golden_cases():
    for path in SPECS:
        for spec in load_variants(path):
            marks = [] if spec.name in DEFAULT_NAMES else [pytest.mark.validation]
            yield pytest.param(spec, 1, id=spec.name, marks=marks)
    threaded = load_spec(EXAMPLES / "somatrogon.yaml", overrides=["threading=true"])
    yield pytest.param(threaded, 2, id="somatrogon_threaded", marks=pytest.mark.validation)


@pytest.mark.parametrize(("spec", "threads"), list(list_golden_cases()))
def test_runtimes_agree_on_log_density_and_gradient(spec, threads):
    model = lower_spec(spec)
    model, records = to_sampling_form(model, read_records(model))
    program = generate_program(model, records)
    points = draw_test_points(model, records)
    # The initial grid and delay limits suit the inits, and reject some of these points.
    options = {"grid": 2 * (spec.name in UNSTABLE_NAMES)}
    if program.backend.has_delay_limits:
        longest = find_longest_delays(program.plan, records, *points)
        options["delay_limits"] = INITIAL_LIMITS.cover(longest)
    data = program.build_stan_data(records, shards=compute_shard_count(records, threads), **options)
    parameters = program.to_stan_parameters(records, *points)

    embedded = translate_executable(program.code).load_data(data, threads=threads)
    actual = embedded.compute_log_density(parameters)
    compiled = compile_executable(program.code, threads=model.threading).load_data(data)
    expected = compiled.compute_log_density(parameters)

    assert np.isfinite(expected.gradients).all()
    assert np.isfinite(expected.values).all()
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-9)
    # The absolute tolerance is for an element whose terms cancel, which has only rounding error.
    np.testing.assert_allclose(actual.gradients, expected.gradients, rtol=1e-7, atol=1e-10)
