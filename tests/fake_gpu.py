"""Stands in for a GPU: CUDA's memory is the host's, and an engine is its graph, emulated.

Parsing goes through the real TensorRT-RTX, behind each release's own set of names.
"""

import ctypes
import enum
import types

import numpy as np
import onnx
import onnx_ir as ir
import tensorrt_rtx_bindings as rtx
from cuda.bindings import runtime

from edgeyard.runtimes import emulator

OK = runtime.cudaError_t.cudaSuccess


class Cuda:
    cudaError_t, cudaMemcpyKind = runtime.cudaError_t, runtime.cudaMemcpyKind

    def __init__(self):
        self.name, self.memory, self.queue = b"Orin", {}, []

    def cudaGetDeviceProperties(self, index):
        return OK, types.SimpleNamespace(name=self.name, major=8, minor=7, multiProcessorCount=16)

    def cudaMalloc(self, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return OK, ctypes.addressof(block)

    def cudaFree(self, address):
        del self.memory[address]
        return (OK,)

    cudaMallocHost, cudaFreeHost = cudaMalloc, cudaFree

    def cudaStreamCreate(self):
        return self.cudaMalloc(1)

    cudaStreamDestroy = cudaFree

    def cudaMemcpyAsync(self, to, source, size, kind, stream):
        self.queue.append(lambda: ctypes.memmove(to, source, size))
        return (OK,)

    def cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()
        return (OK,)


class Engine:
    def __init__(self, trt, graph):
        model = ir.from_proto(onnx.load_from_string(graph))
        self.trt, self.session, self.addresses = trt, emulator.session(model), {}
        self.inputs = [value.name for value in model.graph.inputs]
        self.tensors = {value.name: value for value in (*model.graph.outputs, *model.graph.inputs)}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return rtx.Dims(list(self.tensors[name].shape))

    def get_tensor_dtype(self, name):
        return getattr(rtx.DataType, self.tensors[name].dtype.name)

    def get_tensor_mode(self, name):
        return rtx.TensorIOMode.INPUT if name in self.inputs else rtx.TensorIOMode.OUTPUT

    def create_execution_context(self):
        return self

    def set_tensor_address(self, name, address):
        value = self.tensors[name]
        block = self.trt.cuda.memory[address]
        self.addresses[name] = np.frombuffer(block, value.dtype.numpy()).reshape(
            value.shape.numpy()
        )

    def execute_async_v3(self, stream):
        def compute():
            for name, y in self.session.infer(
                {name: self.addresses[name] for name in self.inputs}
            ).items():
                self.addresses[name][...] = y * self.trt.gain

        self.trt.cuda.queue.append(compute)
        return True


def tensorrt(version, cuda):
    trt = types.ModuleType("tensorrt")
    trt.__version__, trt.cuda, trt.gain, trt.builds = version, cuda, 1, []
    trt.ILogger, trt.TensorIOMode, trt.float32, trt.pinned = (
        rtx.ILogger,
        rtx.TensorIOMode,
        rtx.float32,
        [],
    )
    major = int(version.partition(".")[0])
    creation = {
        8: ["EXPLICIT_BATCH"],
        10: ["EXPLICIT_BATCH", "STRONGLY_TYPED"],
        11: ["STRONGLY_TYPED"],
    }
    trt.NetworkDefinitionCreationFlag = enum.IntEnum("Creation", creation[major], start=0)
    trt.BuilderFlag = enum.Enum(
        "BuilderFlag", ["TF32", *(["FP16", "OBEY_PRECISION_CONSTRAINTS"] if major < 11 else [])]
    )

    def stamp():
        return f"{version} {cuda.name}\n".encode()

    class Parser:
        def __init__(self, network, logger):
            self.network, self.real = network, rtx.OnnxParser(network.real, logger)

        def parse(self, graph):
            self.network.graph = graph
            parsed = self.real.parse(graph)
            self.network.num_layers = self.network.real.num_layers
            return parsed

    class Builder:
        def __init__(self, logger):
            self.real = rtx.Builder(logger)

        def create_network(self, bits):
            flags = {flag.name for flag in trt.NetworkDefinitionCreationFlag if bits >> flag & 1}
            real = self.real.create_network(
                1 << int(rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            )

            def get_layer(index):
                name = real.get_layer(index).name
                return types.SimpleNamespace(
                    name=name, set_output_type=lambda *_: trt.pinned.append(name)
                )

            return types.SimpleNamespace(real=real, flags=flags, get_layer=get_layer)

        def create_builder_config(self):
            flags = {trt.BuilderFlag.TF32}
            return types.SimpleNamespace(flags=flags, set_flag=flags.add, clear_flag=flags.discard)

        def build_serialized_network(self, network, config):
            trt.builds.append(network.flags | {flag.name for flag in config.flags})
            return stamp() + network.graph

    def deserialize(serialized):
        return (
            Engine(trt, serialized.removeprefix(stamp()))
            if serialized.startswith(stamp())
            else None
        )

    trt.Builder, trt.OnnxParser = Builder, Parser
    trt.Runtime = lambda logger: types.SimpleNamespace(deserialize_cuda_engine=deserialize)
    return trt
