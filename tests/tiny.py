"""A 1×1 Conv and a ReLU, and a bundle of them, made with neither PyTorch nor onnx."""

import numpy as np

from edgeyard.bundle import GRAPH, seal, write_probe
from edgeyard.manifest import Layer, Manifest, Origin, TensorSpec

SHAPE = (1, 4, 6, 6)
WEIGHT = np.random.RandomState(0).standard_normal((4, 4, 1, 1)).astype(np.float32)


def sample(seed=0):
    return np.random.RandomState(seed).standard_normal(SHAPE).astype(np.float32)


def answer(x, gain=1):
    return np.einsum("oi,nihw->nohw", gain * WEIGHT[:, :, 0, 0], x).clip(0).astype(np.float32)


def _varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def _message(*fields):
    """Protobuf, from pairs of a field's number and its value."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            encoded += _varint(number << 3 | 2) + _varint(len(value)) + value
    return encoded


def graph(gain=1):
    shape = _message(*((1, _message((1, size))) for size in SHAPE))
    floats = _message((1, _message((1, 1), (2, shape))))
    weight = [*((1, size) for size in WEIGHT.shape), (2, 1), (8, b"w")]
    contents = _message(
        (1, _message((1, b"x"), (1, b"w"), (2, b"h"), (3, b"conv"), (4, b"Conv"))),
        (1, _message((1, b"h"), (2, b"y"), (3, b"relu"), (4, b"Relu"))),
        (2, b"tiny"),
        (5, _message(*weight, (9, (gain * WEIGHT).tobytes()))),
        (11, _message((1, b"x"), (2, floats))),
        (12, _message((1, b"y"), (2, floats))),
    )
    return _message((1, 8), (7, contents), (8, _message((2, 17))))


def bundle(folder, target="onnxruntime", gain=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / GRAPH).write_bytes(graph(gain))
    write_probe(folder, {"x": sample()}, {"y": answer(sample(), gain)})
    x, y = (TensorSpec(name=name, shape=SHAPE, dtype="float32") for name in "xy")
    fields = {"target": target, "precision": "fp32", "opset": 17, "tolerance": 1e-4}
    fields["layers"] = (
        Layer(name="conv", op="Conv", macs=576, parameters=16, outputs=("h",)),
        Layer(name="relu", op="Relu", macs=0, parameters=0, outputs=("y",)),
    )
    return seal(folder, Manifest(model=Origin(name="tiny"), inputs=(x,), outputs=(y,), **fields))
