"""Keeping INT8 right on x86 CPUs without VNNI.

There, both CPU runtimes add each two u8 × s8 products in 16 bits, which full 8-bit weights can
overflow. A bundle says if its weights cannot. Any other gets slower, exact kernels on such a CPU.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgeyard.manifest import Manifest

# What such a bundle has among its `target_facts`.
CANNOT_SATURATE = {"weights": "cannot saturate"}
_TEST_GRAPH = Path(__file__).with_name("saturation.onnx")
# Parts of the names of the operators that make or take quantised tensors.
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "QAttention")


def is_quantised_op(op_type: str) -> bool:
    """Whether the operator makes or takes quantised tensors."""
    return any(word in op_type for word in _QUANTISED)


def may_saturate(manifest: Manifest) -> bool:
    """Whether the bundle lacks the record that its weights cannot saturate."""
    return not CANNOT_SATURATE.items() <= manifest.target_facts.items()


def exact_kernels_note(manifest: Manifest) -> str:
    """What a backend adds to its description when it avoids the kernels that saturate."""
    quantised = any(is_quantised_op(layer.op) for layer in manifest.layers)
    return " with slower, exact INT8 (this CPU has no VNNI)" if quantised else ""


def saturates(run: Callable[[Path, np.ndarray], np.ndarray]) -> bool:
    """Whether a runtime's INT8 kernels saturate here. `run` gives a graph's output for its input.

    The graph is one Q/DQ convolution that averages 16 channels, with weights of 127.
    """
    return bool(run(_TEST_GRAPH, np.full((1, 16, 2, 2), 255, np.float32)).min() < 250)
