import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from stangen.codegen.backends.registry import BACKENDS
from stangen.errors import InputError, StangenError
from stangen.runtime.cmdstan import cache, toolchain
from stangen.runtime.cmdstan.build import compile_program
from stangen.runtime.cmdstan.tasks import run_command, run_tasks
from stangen.runtime.cmdstan.toolchain import find_toolchain


def test_the_installer_caches_under_stangen_cache(tmp_path, monkeypatch):
    import rattler

    cache_directories = []

    async def solve_packages(*_, **__):
        return []

    async def install_packages(*_, cache_dir, **__):
        cache_directories.append(cache_dir)

    monkeypatch.setenv("STANGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(rattler, "Gateway", lambda cache_dir: cache_directories.append(cache_dir))
    monkeypatch.setattr(rattler, "solve", solve_packages)
    monkeypatch.setattr(rattler, "install", install_packages)
    toolchain._install_cmdstan(tmp_path / "prefix")
    assert cache_directories == [tmp_path / "repodata", tmp_path / "packages"]


def test_a_users_cmdstan_in_the_cache_directory_is_not_deleted(tmp_path, monkeypatch):
    makefile = tmp_path / f"cmdstan-{toolchain.PRIVATE_VERSION}/makefile"
    makefile.parent.mkdir()
    makefile.write_text("CMDSTAN_VERSION := 2.39.0\n")
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STANGEN_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="did not install"):
        find_toolchain()
    assert makefile.exists()


def test_concurrent_callers_build_an_entry_once(tmp_path):
    builds = []

    def build_entry(directory):
        builds.append(directory)
        (directory / "product").write_bytes(os.urandom(1_000_000))

    def read_artifact(_):
        return (
            cache.get_or_build_entry(tmp_path / "entry", ["product"], build_entry) / "product"
        ).read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(read_artifact, range(4)))) == len(builds) == 1


def test_an_interrupted_build_leaves_no_entry(tmp_path):
    def build_entry(directory):
        (directory / "product").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_build_entry(tmp_path / "entry", ["product"], build_entry)
    assert not (tmp_path / "entry").exists()


def test_a_corrupt_entry_is_rebuilt(tmp_path):
    def build_entry(directory):
        (directory / "product").write_text("binary")

    product = cache.get_or_build_entry(tmp_path / "entry", ["product"], build_entry) / "product"
    product.write_text("yranib")
    cache.get_or_build_entry(tmp_path / "entry", ["product"], build_entry)
    assert product.read_text() == "binary"


def test_one_failure_kills_the_processes_of_the_other_tasks_only(tmp_path):
    def raise_error():
        raise StangenError("failed")

    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    sleep_task = partial(run_command, [*command, tmp_path])
    unrelated = psutil.Popen(command)
    try:
        before = psutil.Process().children()
        with pytest.raises(StangenError):
            run_tasks([sleep_task, raise_error, sleep_task], tmp_path, concurrency=2)
        assert psutil.Process().children() == before
        assert unrelated.poll() is None
    finally:
        unrelated.kill()
        unrelated.wait()


def create_fake_cmdstan(directory, version, built=True):
    (directory / "bin").mkdir(parents=True)
    (directory / "makefile").write_text(f"CMDSTAN_VERSION := {version}\n")
    if built:
        (directory / "bin/stanc").touch()
    return directory


def test_the_users_newest_cmdstan_is_preferred(tmp_path, monkeypatch):
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for version in ("2.9.0", "2.36.0", "2.35.0"):
        create_fake_cmdstan(tmp_path / f".cmdstan/cmdstan-{version}", version)
    assert find_toolchain().version == "2.36.0"
    monkeypatch.setenv("CMDSTAN", str(create_fake_cmdstan(tmp_path / "named", "2.34.1")))
    assert find_toolchain().version == "2.34.1"


def test_cmdstanpys_default_does_not_select_an_unbuilt_cmdstan(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_fake_cmdstan(tmp_path / ".cmdstan/cmdstan-2.36.0", "2.36.0")
    newest = create_fake_cmdstan(tmp_path / ".cmdstan/cmdstan-2.37.0", "2.37.0", built=False)
    monkeypatch.setenv("CMDSTAN", str(newest))
    assert find_toolchain().version == "2.36.0"


@pytest.mark.parametrize(
    ("version", "built", "target", "cause"),
    [
        ("", True, "stan", "not a CmdStan directory"),
        ("2.26.1", True, "stan", "2.33 or later"),
        ("2.36.0", False, "stan", "make build"),
        ("2.36.0", True, "torsten", "has no Torsten"),
    ],
)
def test_a_wrong_toolchain_is_named(tmp_path, monkeypatch, version, built, target, cause):
    monkeypatch.delenv("STANGEN_TORSTEN", raising=False)
    monkeypatch.setenv("CMDSTAN", str(create_fake_cmdstan(tmp_path, version, built)))
    with pytest.raises(InputError, match=cause):
        compile_program("model {}", fork=BACKENDS[target].cmdstan_fork)
