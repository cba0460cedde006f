import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import edgeyard
from edgeyard.cli import main

os.environ["DEPTHAI_PROTOCOL"] = "usb"  # never search the network for cameras
os.environ["EDGEYARD_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "edgeyard")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capfd):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["edgeyard", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def small_ewasr():
    """eWaSR at 64×96 with one mixer, whose masks hold all three classes."""
    from tests import support

    model = edgeyard.create_model("ewasr_resnet18_imu", mixer="C", enricher="S", project=True)
    return support.centre_classes(support.with_recipe_weights(model), [support.scene(64, 96)])


@pytest.fixture(scope="session")
def ewasr_bundle(small_ewasr, tmp_path_factory):
    """Exports `small_ewasr` once for each target that is asked for."""
    folder, made = tmp_path_factory.mktemp("ewasr"), {}

    def for_target(target="onnxruntime"):
        if target not in made:
            made[target] = edgeyard.export(
                small_ewasr, out=folder / target, target=target, size=(64, 96)
            )
        return made[target]

    return for_target


@pytest.fixture
def gpu(monkeypatch):
    """Installs a fake GPU with that release of TensorRT."""
    from tests import fake_gpu

    cuda = fake_gpu.Cuda()
    monkeypatch.setattr("edgeyard.runtimes.cuda.runtime", cuda)

    def install(version="10.3.0"):
        monkeypatch.setitem(sys.modules, "tensorrt", trt := fake_gpu.tensorrt(version, cuda))
        return trt

    return install
