"""Every name that the runners take from a vendor's module is in the real one.

Names on the vendors' objects are held to the real classes by `StandIn`, as the fakes are used.
"""

import ast
import functools
import re
from pathlib import Path

import depthai
import pynvml
import pytest
import tensorrt_rtx_bindings
from cuda.bindings import runtime

import edgeyard
from tests.stand_in import StandIn

# TensorRT 8.6 and 10 have these. TensorRT-RTX, like 11, has only strong typing.
BEFORE_STRONG_TYPING = {
    "BuilderFlag.FP16",
    "BuilderFlag.INT8",
    "BuilderFlag.OBEY_PRECISION_CONSTRAINTS",
    "IInt8EntropyCalibrator2",
}


@pytest.mark.parametrize(
    ("module", "files", "pattern", "absent"),
    [
        (depthai, "oak/*.py", r"\bdai\.([\w.]+)", set()),
        (tensorrt_rtx_bindings, "tensorrt/*.py", r"\b_?trt\.([\w.]+)", BEFORE_STRONG_TYPING),
        (runtime, "tensorrt/cuda.py", r"(?:_runtime\.|')(cuda[A-Z][\w.]+)", set()),
        (pynvml, "tensorrt/meters.py", r"\bpynvml\.([\w.]+)", set()),
    ],
    ids=["depthai", "tensorrt", "cuda", "nvml"],
)
def test_the_real_module_has_each_name(module, files, pattern, absent):
    def exists(name):
        return (
            functools.reduce(lambda x, y: getattr(x, y, None), name.split("."), module) is not None
        )

    paths = (Path(edgeyard.__file__).parent / "targets").glob(files)
    code = "\n".join(ast.unparse(ast.parse(path.read_text())) for path in paths)
    names = set(re.findall(pattern, code))
    assert len(names) >= 5
    assert {name for name in names if not exists(name)} == absent


def test_a_fake_cannot_have_a_name_that_the_vendor_lacks():
    with pytest.raises(AssertionError, match="Device has no getPower"):

        class Device(StandIn, real=depthai.Device):
            getPower = None
