"""Where export and `--json` write: each replaces only its own files, and only on success."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgeyard
from edgeyard import bundle as bundles
from tests import tiny
from tests.support import contents

QUICK = ("--runs", 2, "--latency-only")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path / "cache"))
    (tmp_path / "m.onnx").write_bytes(tiny.graph())
    return tmp_path / "m.onnx"


@pytest.fixture
def bundle(tmp_path):
    return tiny.bundle(tmp_path / "b").path


def gain_of(bundle):
    with edgeyard.load(bundle) as runner:
        probe, expected = runner.bundle.probe()
        assert np.allclose(runner(**probe)["y"], expected["y"], atol=1e-4)
        return round(runner(x=tiny.sample())["y"].sum() / tiny.answer(tiny.sample()).sum())


def with_mounts(script, *arguments):
    """Run a shell script in a private mount namespace. `$0` is Python."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = ["unshare", "-rm", "sh", "-ec", script, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_exports_with_different_caches_share_one_lock(source, tmp_path, monkeypatch):
    with bundles.staging(tmp_path / "b") as stage:
        tiny.bundle(stage, gain=2)
        monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path / "another"))
        with pytest.raises(edgeyard.InputError, match="Another export"):
            edgeyard.export(source, out=tmp_path / "b")
    assert gain_of(tmp_path / "b") == 2


@pytest.mark.parametrize("renames", range(2, 6))
def test_a_kill_while_publishing_leaves_the_old_bundle_or_the_new(bundle, renames):
    script = (
        "import itertools, os, pathlib, sys; from edgeyard import bundle; from tests import tiny\n"
        "count = itertools.count(1)\n"
        f"sys.addaudithook(lambda x, _: x == 'os.rename' and next(count) == {renames} "
        "and os.kill(os.getpid(), 9))\n"
        "with bundle.staging(pathlib.Path(sys.argv[1])) as stage: tiny.bundle(stage, gain=2)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", script, bundle], cwd=root).returncode == -9
    assert gain_of(bundle) == (1 if renames == 2 else 2)
    with bundles.staging(bundle) as stage:
        tiny.bundle(stage, gain=3)
    assert (gain_of(bundle), len([*bundle.parent.rglob("*")])) == (3, 4)


def test_the_working_directory_and_open_files_survive(source, bundle, cli, monkeypatch):
    monkeypatch.chdir(bundle)
    with (bundle / "log.txt").open("w") as log:
        assert cli("export", source, "-o", ".").status == 0
        log.write("done")
    assert (gain_of("."), Path("log.txt").read_text()) == (1, "done")


def test_mount_points_take_a_bundle_and_a_result(source, bundle, tmp_path):
    (tmp_path / "volume").mkdir()
    for name in ("r.json", "mounted.json"):
        (tmp_path / name).touch()
    source.write_bytes(tiny.graph(gain=2))
    script = (
        'cd "$1"; mount --bind b volume; mount --bind r.json mounted.json\n'
        '"$0" -m edgeyard export m.onnx -o volume\n'
        '"$0" -m edgeyard bench volume --runs 2 --latency-only --json mounted.json'
    )
    with_mounts(script, tmp_path)
    assert gain_of(bundle) == 2 and not [*tmp_path.rglob(".edgeyard*")]
    assert json.loads((tmp_path / "r.json").read_text())["format"] == "edgeyard-bench"


def test_a_cache_that_cannot_be_written_costs_only_time(source, cli, tmp_path):
    (tmp_path / "cache").touch()  # stops root too, which a folder's mode would not
    assert cli("export", source, "-o", tmp_path / "b").status == 0
    assert gain_of(tmp_path / "b") == 1


@pytest.mark.parametrize("cache", [True, False])
def test_engines_stay_until_the_graph_changes(source, tmp_path, cache):
    engines = edgeyard.export(source, out=tmp_path / "b").path / "engines"
    engines.mkdir()
    for name in ("built.engine", "notes.txt"):
        (engines / name).touch()
    edgeyard.export(source, out=tmp_path / "b", cache=cache)
    assert len([*engines.iterdir()]) == 2
    source.write_bytes(tiny.graph(gain=2))
    edgeyard.export(source, out=tmp_path / "b", cache=cache)
    assert [path.name for path in engines.iterdir()] == ["notes.txt"]


def test_a_result_goes_through_a_link_and_keeps_its_permissions(bundle, cli, tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "r.json"
    target.touch(0o600)
    link.symlink_to(target.name)
    assert cli("bench", bundle, *QUICK, "--json", link).status == 0
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    assert json.loads(target.read_text())["format"] == "edgeyard-bench"


def test_a_result_goes_into_a_pipe_or_after_the_table(bundle, cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert cli("bench", bundle, *QUICK, "--json", pipe).status == 0
        assert (pipe.is_fifo(), json.load(reader)["format"]) == (True, "edgeyard-bench")
    (stdout := tmp_path / "stdout").symlink_to("/proc/self/fd/1")  # as /dev/stdout is
    table, brace, rest = cli("bench", bundle, *QUICK, "--json", stdout).out.partition("{")
    assert "p50" in table and json.loads(brace + rest)["format"] == "edgeyard-bench"


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("b/manifest.json", "part of a bundle"),
        ("data/instances.json", "part of the data"),
        ("data/0.npy/r.json", "File exists"),
    ],
)
def test_a_result_never_takes_an_inputs_place(bundle, cli, tmp_path, name, problem):
    (data := tmp_path / "data").mkdir()
    np.save(data / "0.npy", tiny.sample())
    (data / "instances.json").write_text("{}")
    command, before = ("eval", bundle, bundle, "--data", data, "--json"), contents(tmp_path)
    done = cli(*command, tmp_path / name)
    assert (done.status, problem in done.err, contents(tmp_path)) == (2, True, before)
    assert [cli(*command, data / "scores.json").status for _ in range(2)] == [0, 0]
