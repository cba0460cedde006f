import json
import shutil
import signal
import subprocess
import sys

import pytest
from torch import nn

import edgeyard
from edgeyard import bundle as bundles
from tests.support import contents, normal, operators


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return edgeyard.export(nn.ReLU(), normal(4), out=tmp_path_factory.mktemp("relu") / "b").path


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "b")


def edit_manifest(bundle, **fields):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_replacing_keeps_the_users_files_and_drops_old_engines(bundle):
    for name in ("results/last.json", "engines/old.engine"):
        (bundle / name).parent.mkdir()
        (bundle / name).write_text("kept?")
    assert operators(edgeyard.export(nn.Sigmoid(), normal(4), out=bundle)) == {"Sigmoid": 1}
    assert (bundle / "results/last.json").read_text() == "kept?"
    assert not (bundle / "engines").exists()
    assert [path.name for path in bundle.parent.iterdir()] == ["b"]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"name": "a web app"}')
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(edgeyard.InputError, match="not a bundle"):
            edgeyard.export(nn.ReLU(), normal(4), out=out)
    assert contents(tmp_path) == before


def test_a_killed_export_leaves_the_old_bundle_whole(bundle):
    before = contents(bundle)
    script = (
        "import os, pathlib, sys; from edgeyard import bundle\n"
        "with bundle.staging(pathlib.Path(sys.argv[1])) as stage:\n"
        "    (stage / 'model.onnx').write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, bundle]).returncode == -signal.SIGKILL
    assert contents(bundle) == before

    edgeyard.export(nn.Sigmoid(), normal(4), out=bundle)
    assert [path.name for path in bundle.parent.iterdir()] == ["b"]


def test_a_second_export_to_one_folder_is_refused(bundle):
    with pytest.raises(edgeyard.InputError, match="Another export"), bundles.staging(bundle):
        edgeyard.export(nn.Sigmoid(), normal(4), out=bundle)
    assert operators(edgeyard.Bundle.open(bundle)) == {"Relu": 1}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda b: (b / "model.onnx").write_bytes(b"cut"),
            "differs from the file that was verified",
        ),
        (lambda b: (b / "model.onnx").unlink(), "is missing"),
        (lambda b: (b / "manifest.json").write_text("{"), "no readable manifest.*line 1"),
        (lambda b: edit_manifest(b, format_version="1"), "damaged at format_version"),
        (lambda b: edit_manifest(b, format_version=3), "Upgrade edgeyard"),
        (lambda b: edit_manifest(b, files={"../model.onnx": ""}), "damaged at files"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damaged_bundles(bundle, damage, message):
    damage(bundle)
    with pytest.raises(edgeyard.InputError, match=message):
        edgeyard.load(bundle)
