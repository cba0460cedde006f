"""Finding the module behind each of a runtime's layers, which it has fused and renamed."""

import itertools
import posixpath
import re
from collections.abc import Sequence

from edgeyard.benchmarks.profile.records import NO_MODULE
from edgeyard.manifest import Layer
from edgeyard.runtimes.backend import Kernel

_WEIGHTED = re.compile("Conv|Gemm|MatMul")
# A convolution's bias, activation and quantisation all come within this many nodes of it.
_LONGEST_FUSION = 12


def module_of(layer: Layer) -> str:
    """The path of the PyTorch module that a node came from."""
    # PyTorch's older exporter writes layer1.0.conv1 as /layer1/layer1.0/conv1.
    scopes = [scope for scope in layer.name.split("/")[:-1] if scope]
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(a for a, b in pairs if not b.startswith(f"{a}.")) or NO_MODULE


def modules_of(kernels: Sequence[Kernel], layers: Sequence[Layer]) -> list[str]:
    """Each kernel's module: that of its convolution or product, or the parent of several."""
    sources = _sources(kernels, layers)
    unclaimed = {index for index, layer in enumerate(layers) if layer.macs}.difference(*sources)
    # onnxruntime names a fused convolution after its activation's output.
    for kernel, found in sorted(zip(kernels, sources, strict=True), key=lambda pair: pair[1]):
        if found and _WEIGHTED.search(kernel.op_type) and not any(layers[i].macs for i in found):
            last = found[0]
            if near := unclaimed.intersection(range(last - _LONGEST_FUSION, last)):
                found[:] = [max(near, key=lambda i: (len(_shared([layers[i], layers[last]])), i))]
                unclaimed -= set(found)
    groups = ([layers[index] for index in found] for found in sources)
    return [_shared([x for x in group if x.macs] or group) or NO_MODULE for group in groups]


def _sources(kernels: Sequence[Kernel], layers: Sequence[Layer]) -> list[list[int]]:
    """The positions of the nodes that each kernel's name mentions."""
    positions = {name: index for index, layer in enumerate(layers) for name in layer.outputs}
    positions |= {layer.name: index for index, layer in enumerate(layers)}
    longest_first = "|".join(map(re.escape, sorted(filter(None, positions), key=len, reverse=True)))
    mention = re.compile(rf"(?<![\w./])(?:{longest_first})(?![^\W_])")

    def mentioned(kernel: Kernel) -> list[int]:
        if kernel.op_type.startswith("Reorder"):
            return []
        # A runtime may name a fused span by its two ends, as FIRST...LAST.
        found = sorted(positions[name] for name in mention.findall(kernel.name.replace("...", " ")))
        return list(range(found[0], found[-1] + 1)) if found and "..." in kernel.name else found

    return list(map(mentioned, kernels))


def _shared(layers: Sequence[Layer]) -> str:
    """The innermost module that holds all of these that have one."""
    names = set(map(module_of, layers)) - {NO_MODULE}
    paths = [name.replace(".", "/").lstrip("/") for name in names]
    return posixpath.commonpath(paths).replace("/", ".") if paths else ""
