"""Running on the CPU through OpenVINO."""

import sys
import threading
from typing import Any

import numpy as np

from edgeyard import storage
from edgeyard.bundle import GRAPH, Bundle, Tensors
from edgeyard.errors import CompileError, gist, needs_extra
from edgeyard.runtimes.backend import Backend, Settings


def import_openvino() -> Any:
    """Importing OpenVINO reports to Intel, unless its telemetry package seems absent."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    try:
        with needs_extra("openvino"):
            import openvino
    finally:
        if modules["openvino_telemetry"] is None:
            del modules["openvino_telemetry"]
    return openvino


def _deform_conv(node: Any) -> Any:
    """OpenVINO's kernel beats our lowering, but its ONNX reader knows it only from 2026.5."""
    ops = import_openvino().opset8
    given = [node.get_input(index) for index in range(node.get_input_size())]
    x, weight, offsets, bias, mask = (
        None if value is None or value.get_node().get_type_name() == "NullNode" else value
        for value in [*given, None, None][:5]
    )
    pads = node.get_attribute("pads", [0] * 4)
    y = ops.deformable_convolution(
        x,
        offsets,
        weight,
        strides=node.get_attribute("strides", [1, 1]),
        pads_begin=pads[:2],
        pads_end=pads[2:],
        dilations=node.get_attribute("dilations", [1, 1]),
        mask=mask,
        group=node.get_attribute("group", 1),
        deformable_group=node.get_attribute("offset_group", 1),
        bilinear_interpolation_pad=True,
    )
    return (y if bias is None else ops.add(y, ops.reshape(bias, [1, -1, 1, 1], False))).outputs()


class OpenVino(Backend):
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._ov = import_openvino()
        version = self._ov.get_version().partition("-")[0]
        self.description = f"OpenVINO {version}"
        # Left alone, it computes in bf16 wherever the CPU has that.
        config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        # Pinning would put every runner in the program on the same cores.
        config["ENABLE_CPU_PINNING"] = False
        if settings.threads:
            config["INFERENCE_NUM_THREADS"] = settings.threads
        graph = bundle.file(GRAPH)
        # OpenVINO's own key is the file's name and date, so the contents choose the folder.
        key = (self.description, bundle.manifest.files[GRAPH], str(graph.resolve()))
        if settings.cache and (cache := storage.compiled_model_dir(*key)):
            config["CACHE_DIR"] = str(cache)
        from openvino.frontend.onnx import ConversionExtension

        core = self._ov.Core()
        core.add_extension(ConversionExtension("DeformConv", _deform_conv))
        try:
            compiled = core.compile_model(str(graph), "CPU", config)
        except Exception as error:
            lines = [line for line in str(error).splitlines() if "src/" not in line]
            raise CompileError(
                f"OpenVINO cannot compile the graph: {gist(chr(10).join(lines), 6)} "
                "Try --target onnxruntime."
            ) from error
        self.threads = compiled.get_property("INFERENCE_NUM_THREADS")
        self._request = compiled.create_infer_request()
        # By position: it renames a tensor that passes straight through, and drops unused inputs.
        names = [spec.name for spec in bundle.manifest.inputs]
        self._inputs = (
            names
            if len(names) == len(compiled.inputs)
            else [port.any_name for port in compiled.inputs]
        )
        self._outputs = [spec.name for spec in bundle.manifest.outputs]
        self._lock = threading.Lock()

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        request = self._request
        with self._lock:
            for index, name in enumerate(self._inputs):
                array = feeds[name]
                shareable = array.flags.writeable and array.ndim > 0
                request.set_input_tensor(index, self._ov.Tensor(array, shared_memory=shareable))
            request.infer(share_outputs=True)
            return {
                name: request.get_output_tensor(index).data.copy()
                for index, name in enumerate(self._outputs)
            }


open_backend = OpenVino
