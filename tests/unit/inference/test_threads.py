"""Shard sizes, and the default number of threads."""

from dataclasses import replace

import pandas as pd
import pytest

from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.inference.settings import Settings
from stangen.inference.threads import choose_threads
from stangen.model.lowering.passes import lower_spec
from stangen.schedule.shards import compute_shard_count
from stangen.spec.load import load_spec
from tests.helpers import structures


def build_table(*samples):
    rows = [
        {"ID": subject, "TIME": time, "AMT": 100 * (time == 0), "DV": time or None}
        for subject, count in enumerate(samples)
        for time in range(count + 1)
    ]
    return pd.DataFrame(rows).assign(CL=1, V=10)


def load_model_and_records(table, **keys):
    model = lower_spec(load_spec(structures.INTRAVENOUS.build_spec(**keys)))
    return model, read_records(model, table)


@pytest.mark.parametrize("target", ["stan", "torsten"])
def test_shards_are_balanced_by_work_and_never_empty(target):
    table = build_table(0, *[10] * 10, 11)
    # The last subject's infusions are as much work as all the other subjects together.
    table.loc[table.ID.eq(11) & table.AMT.gt(0), ["RATE", "II", "ADDL"]] = 5000, 0.05, 200
    model, records = load_model_and_records(table, threading=True, target=target)
    program = generate_program(model, records)
    assert sorted(program.build_stan_data(records, shards=2)["shard_n_obs"]) == [11, 100]
    assert sorted(program.build_stan_data(records, shards=50)["shard_n_obs"]) == [*[10] * 10, 11]


@pytest.mark.parametrize(
    ("subject_count", "threads", "shards"), [(5, 3, 3), (1000, 2, 50), (1000, 3, 48)]
)
def test_large_data_give_each_thread_many_small_shards(subject_count, threads, shards):
    assert (
        compute_shard_count(load_model_and_records(build_table(*[20] * subject_count))[1], threads)
        == shards
    )


@pytest.mark.parametrize(
    ("samples", "keys", "settings", "threads"),
    [
        ([20] * 50, {"solver": {"method": "rk45"}}, {"cores": 4}, 1),  # chains come first
        ([20] * 50, {"solver": {"method": "rk45"}}, {"cores": 9}, 2),
        ([20] * 50, {"target": "torsten"}, {"cores": 16}, 4),
        ([1000], {"solver": {"method": "rk45"}}, {"cores": 16}, 1),  # a subject is not split
        ([5] * 10, {"solver": {"method": "rk45"}}, {"cores": 16}, 1),
        ([20] * 50, {}, {"cores": 64}, 1),
        ([20] * 1000, {}, {"cores": 8}, 1),  # two threads do not make up for the lost vectors
        ([20] * 1000, {}, {"cores": 32}, 8),
        ([20] * 1000, {"threading": True}, {"cores": 8}, 2),
    ],
)
def test_the_cmdstan_default_uses_threads_only_where_they_are_faster(
    samples, keys, settings, threads
):
    model, records = load_model_and_records(build_table(*samples), **keys)
    model = replace(model, runtime_choice="cmdstan")
    assert choose_threads(model, records, Settings(**settings)) == threads


@pytest.mark.parametrize(
    ("runtime", "keys", "threads"),
    [
        ("auto", {"solver": {"method": "rk45"}}, 1),
        ("auto", {"threading": True}, 1),
        ("stanli", {"threading": True}, 1),
        ("auto", {"target": "torsten"}, 8),
    ],
)
def test_the_default_is_one_thread_unless_cmdstan_is_required(runtime, keys, threads):
    model, records = load_model_and_records(build_table(*[20] * 1000), **keys)
    model = replace(model, runtime_choice=runtime)
    assert choose_threads(model, records, Settings(cores=32)) == threads


@pytest.mark.parametrize(
    ("subject_count", "prior_only", "threads"), [(10, False, 3), (1, False, 1), (10, True, 1)]
)
def test_requested_threads_are_limited_to_those_with_work(subject_count, prior_only, threads):
    model, records = load_model_and_records(build_table(*[5] * subject_count))
    settings = Settings(cores=2, threads=3, prior_only=prior_only)
    assert choose_threads(model, records, settings) == threads
