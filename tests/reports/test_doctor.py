import sys

import pytest

from edgeyard.reports import doctor
from tests import boards


def finding(ability):
    return next(found for found in doctor.examine() if found.ability == ability)


def test_a_jetson_is_told_to_install_tensorrt_or_to_let_its_venv_see_it(root, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    root(boards.ORIN_NANO)
    assert finding("run on tensorrt").step == "sudo apt install nvidia-jetpack"
    root({"usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""})
    done = cli("doctor")
    assert done.status == 0
    for text in ("venv --system-site-packages", "module's VDD_IN", "sudo jetson_clocks"):
        assert text in done.out


def test_a_gpu_is_named(root, gpu):
    gpu()
    assert finding("run on tensorrt").detail == "TensorRT 10.3.0 on Orin (sm87, 16 SMs)"


def test_an_oak_that_cannot_be_opened_gets_the_udev_rule(root):
    assert finding("run on oak").detail == "no OAK is on USB"
    port = {"idVendor": "03e7", "busnum": 1, "devnum": 4}
    root({f"sys/bus/usb/devices/1-2/{name}": value for name, value in port.items()})
    assert 'ATTRS{idVendor}=="03e7", MODE="0666"' in finding("run on oak").step
    root({"dev/bus/usb/001/004": ""})
    assert finding("run on oak").works


@pytest.mark.parametrize(
    ("module", "ability", "extra"),
    [("torch", "export for oak", "export"), ("depthai", "run on oak", "oak")],
)
def test_a_missing_package_names_its_extra(monkeypatch, module, ability, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert finding(ability).step == f"pip install '.[{extra}]'"
