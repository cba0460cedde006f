"""Other people's quantisers and runtimes, with their best settings."""

import logging
import os
import sys
import tempfile
import types
from pathlib import Path

import onnx

from edgeyard.targets.openvino.backend import import_openvino

_SYMMETRIC = {"ActivationSymmetric": True, "WeightSymmetric": True}
_ONLY_INPUTS = {"OpTypesToExcludeOutputQuantization": ["Conv", "Gemm"], "QuantizeBias": False}
ONNXRUNTIME_INT8 = {
    "symmetric": {"extra_options": _SYMMETRIC},
    "by TensorRT's rules, tuned": {
        "percentile": True,
        "op_types_to_quantize": ["Conv", "Gemm"],
        "extra_options": _SYMMETRIC | _ONLY_INPUTS | {"CalibPercentile": 99.99},
    },
}


def by_onnxruntime(graph, samples, percentile=False, unsigned=False, **options):
    from onnxruntime import quantization

    names = [value.name for value in graph.graph.input]
    feeds = (dict(zip(names, sample, strict=True)) for sample in samples)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(graph, source := Path(scratch, "fp32.onnx"))
        quantization.quantize_static(
            source,
            result := Path(scratch, "int8.onnx"),
            types.SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=quantization.QuantType["QUInt8" if unsigned else "QInt8"],
            calibrate_method=quantization.CalibrationMethod[
                "Percentile" if percentile else "MinMax"
            ],
            **options,
        )
        return onnx.load(result)


def for_openvino(graph):
    return import_openvino().Core().read_model(graph.SerializeToString())


def by_nncf(graph, samples):
    # Each of these alone keeps NNCF from reporting to its maker.
    os.environ["NNCF_CI"], sys.modules["openvino_telemetry"] = "1", None
    model = for_openvino(graph)
    import nncf

    nncf.set_log_level(logging.ERROR)
    return nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples))


def on_openvino(model, floats, threads):
    """Takes the inputs in order, and returns every output without copying."""
    config = {
        "INFERENCE_PRECISION_HINT": floats,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    request = import_openvino().Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda *x: request.infer(x, share_inputs=True, share_outputs=True).to_tuple()
