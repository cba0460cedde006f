"""The cache of compiled models never changes an answer."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgeyard
from tests import tiny

pytestmark = pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
_CHECK = "import sys, tests.runtimes.test_compiled_cache as t; t.check_answer(sys.argv[1])"


def check_answer(bundle):
    with edgeyard.load(bundle) as runner:
        assert np.allclose(runner(x=tiny.sample())["y"], tiny.answer(tiny.sample()), atol=1e-5)


@pytest.fixture
def cached(tiny_bundle, target, tmp_path, monkeypatch):
    """The one file in a cache of its own."""
    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path))
    check_answer(tiny_bundle(target))
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    return path


def zero_a_weight(path):
    """This leaves a file that its runtime still loads."""
    weight = tiny.WEIGHT.flat[np.abs(tiny.WEIGHT).argmax()].tobytes()
    assert weight in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(4)))


def test_an_intact_model_is_used_as_it_is(tiny_bundle, target, cached):
    os.utime(cached, (0, 0))
    check_answer(tiny_bundle(target))
    assert cached.stat().st_mtime == 0


def test_a_zeroed_weight_is_found_and_the_model_is_made_again(tiny_bundle, target, cached):
    zero_a_weight(cached)
    damaged = cached.read_bytes()
    check_answer(tiny_bundle(target))
    assert cached.read_bytes() != damaged


@pytest.mark.parametrize("state", ["intact", "damaged", "empty"])
def test_a_read_only_cache_changes_no_answer(tiny_bundle, target, cached, state, tmp_path):
    if state == "damaged":
        zero_a_weight(cached)
    elif state == "empty":
        cached.unlink()
    # Permissions bind root only without this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        command = [*prefix, sys.executable, "-c", _CHECK, tiny_bundle(target)]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert cached.exists() == (state != "empty")


@pytest.mark.parametrize("odd", ["bundle", "cache"])
def test_a_folder_whose_name_is_not_utf_8(target, odd, tmp_path, monkeypatch):
    folders = {name: tmp_path / name for name in ("bundle", "cache")}
    folders[odd] = tmp_path / os.fsdecode(b"caf\xe9")
    monkeypatch.setenv("EDGEYARD_CACHE", str(folders["cache"]))
    bundle = tiny.bundle(folders["bundle"], target)
    for _ in ("compiled", "cached"):
        check_answer(bundle)
