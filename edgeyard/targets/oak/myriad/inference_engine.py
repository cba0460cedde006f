"""OpenVINO 2021.4's Inference Engine. Its errors are C++ exceptions, which abort the process."""

import struct
from collections.abc import Mapping
from pathlib import Path

import libusb_package
import numpy as np

from edgeyard.targets.oak.myriad import cxx

_READ_NETWORK = "_ZNK15InferenceEngine4Core11ReadNetworkERKSsS2_"
_LOAD_NETWORK = (
    "_ZN15InferenceEngine4Core11LoadNetworkERKNS_10CNNNetworkERKSsRKSt3mapISsSsSt4lessISsE"
    "SaISt4pairIS4_SsEEE"
)
_SET_PRECISION = "_ZN15InferenceEngine4Data12setPrecisionERKNS_9PrecisionE"
_SET_BLOB = "_ZN15InferenceEngine12InferRequest7SetBlobERKSsRKSt10shared_ptrINS_4BlobEE"
_WRAP_MEMORY = "_Z24make_blob_with_precisionRKN15InferenceEngine10TensorDescEPv"
# InputInfo holds its Data behind its pre-processing settings.
_INPUT_DATA = 40
# InferenceEngine::Precision: bits, name, whether it is a float, and its enumerator.
_PRECISIONS = {
    "float32": (32, b"FP32", True, 10),
    "float16": (16, b"FP16", True, 11),
    "uint8": (8, b"U8", False, 40),
    "int32": (32, b"I32", False, 70),
}


class Network:
    """An ONNX graph that the Inference Engine has read."""

    def __init__(self, libraries: Path, graph: Path, types: Mapping[str, str]) -> None:
        """`types` gives the NumPy type in which each input and output crosses to the device."""
        cxx.Library(str(libusb_package.get_library_path()))  # the MYRIAD plugin links to it
        self._engine = engine = cxx.Library(str(libraries / "libinference_engine.so"))
        plugins = cxx.string(libraries / "plugins.xml")
        self._core = engine.make("_ZN15InferenceEngine4CoreC1ERKSs", plugins)
        self._network = engine.make(_READ_NETWORK, self._core, cxx.string(graph), cxx.string(""))
        inputs = engine.make("_ZNK15InferenceEngine10CNNNetwork13getInputsInfoEv", self._network)
        outputs = engine.make("_ZNK15InferenceEngine10CNNNetwork14getOutputsInfoEv", self._network)
        self._ports = dict(cxx.pointer_map_items(outputs)) | {
            name: cxx.word(info + _INPUT_DATA).value for name, info in cxx.pointer_map_items(inputs)
        }
        for name, data in self._ports.items():
            bits, label, is_float, code = _PRECISIONS[types[name]]
            precision = struct.pack("QQ?B", bits, cxx.allocate(label), is_float, code)
            engine.call(_SET_PRECISION, data, cxx.allocate(precision))
        self._loaded = 0

    def load(self, device: str, config: Mapping[str, str]) -> None:
        """Compile it for that device."""
        arguments = (self._core, self._network, cxx.string(device), cxx.string_map(config))
        self._loaded = self._engine.make(_LOAD_NETWORK, *arguments)

    def export(self, blob: Path) -> None:
        """Write the compiled blob."""
        symbol = "_ZN15InferenceEngine17ExecutableNetwork6ExportERKSs"
        self._engine.call(symbol, self._loaded, cxx.string(blob))

    def save_stage_graph(self, xml: Path) -> None:
        """Write the compiler's graph of stages."""
        symbol = "_ZN15InferenceEngine17ExecutableNetwork16GetExecGraphInfoEv"
        graph = self._engine.make(symbol, self._loaded)
        files = cxx.string(xml), cxx.string(xml.with_suffix(".bin"))
        self._engine.call("_ZNK15InferenceEngine10CNNNetwork9serializeERKSsS2_", graph, *files)

    def infer(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Read the inputs among these arrays, and fill the outputs."""
        engine = self._engine
        symbol = "_ZN15InferenceEngine17ExecutableNetwork18CreateInferRequestEv"
        request = engine.make(symbol, self._loaded)
        for name, data in self._ports.items():
            description = engine.call("_ZNK15InferenceEngine4Data13getTensorDescEv", data)
            blob = engine.make(_WRAP_MEMORY, description, tensors[name].ctypes.data)
            engine.call(_SET_BLOB, request, cxx.string(name), blob)
        engine.call("_ZN15InferenceEngine12InferRequest5InferEv", request)
