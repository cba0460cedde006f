"""One converter for each precision. Each can keep some layers in a higher precision."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from edgeyard.calibration.float_sessions import Feeds
from edgeyard.calibration.fp16 import fp32_nodes, to_fp16
from edgeyard.calibration.int8 import Quantiser, int8_region
from edgeyard.calibration.overflow import Peaks, clamp_masks, measure_peaks
from edgeyard.calibration.rescaling import rescale
from edgeyard.calibration.sensitivity import LayerSensitivity, Step, rounding_errors
from edgeyard.passes.core import cost
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.core.nodes import op_type
from edgeyard.runtimes.emulator import BFLOAT, FLOAT, HALF
from edgeyard.runtimes.operators import WEIGHTED
from edgeyard.runtimes.target import Target
from edgeyard.tasks.metrics.agreement import Rules


@dataclass(frozen=True)
class Converted:
    """A graph in its reduced precision."""

    model: ir.Model
    # The nodes that the runtime must keep in FP32.
    fp32_nodes: tuple[str, ...] = ()
    # The share of the MACs that is in the reduced precision.
    share: float = 0


class PrecisionConverter(ABC):
    """Converts an FP32 graph to one precision, and measures which layers suffer most from it.

    `floats` is the precision of the nodes that are not in INT8.
    """

    precision: str
    floats: str
    # The names of the approximations that were applied to the graph.
    approximations: tuple[str, ...] = ()

    def __init__(
        self, model: ir.Model, target: Target, feeds: Feeds, rules: Rules | None = None
    ) -> None:
        self.model, self.target, self.feeds, self.rules = model, target, feeds, rules

    @property
    def label(self) -> str:
        """The name in export's table, such as "int8+bf16", followed by any approximations."""
        usual = self.precision != "int8" or self.floats == self.target.int8.floats[0]
        name = self.precision if usual else f"{self.precision}+{self.floats}"
        return ", ".join([name, *self.approximations])

    @abstractmethod
    def convert(self, kept: Collection[str]) -> Converted:
        """Convert the graph, with the nodes named in `kept` left in a higher precision."""

    def sensitivities(self) -> list[LayerSensitivity]:
        """The error that each layer adds. It is empty if the target has no higher precision."""
        return []


class Fp32Converter(PrecisionConverter):
    """Leaves the graph as it is."""

    precision = floats = "fp32"

    def convert(self, kept: Collection[str]) -> Converted:
        return Converted(self.model)


class _SixteenBitConverter(PrecisionConverter):
    dtype: ir.DataType

    def sensitivities(self) -> list[LayerSensitivity]:
        return self._sensitivities

    @cached_property
    def _sensitivities(self) -> list[LayerSensitivity]:
        """Measure each layer together with the nodes up to the next layer."""
        if "fp32" not in self.target.precisions:
            return []
        nodes = [node for node in self.model.graph if node.outputs[0].dtype == FLOAT]
        steps: list[Step] = [("Cast", [], {"to": int(to)}) for to in (self.dtype, FLOAT)]
        roundings = [(node.outputs[0], steps) for node in nodes]
        errors = rounding_errors(self.model, roundings, self.feeds, self.rules)
        starts = [i for i, node in enumerate(nodes) if i == 0 or op_type(node) in WEIGHTED]
        return [
            # The next layer is included, or it would round the group's output again.
            LayerSensitivity(
                tuple(node.name or "" for node in nodes[start : end + 1]),
                sum(errors[start:end]),
                sum(map(cost.macs, nodes[start : end + 1])),
            )
            for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)
        ]

    def _share(self, in_fp32: Collection[str]) -> float:
        kept = sum(cost.macs(node) for node in self.model.graph if node.name in in_fp32)
        return 1 - kept / (cost.measure(self.model.graph).macs or 1)


class Bf16Converter(_SixteenBitConverter):
    """Only lists the nodes to keep in FP32, since the runtime converts to bf16 as it loads."""

    precision = floats = "bf16"
    dtype = BFLOAT

    def convert(self, kept: Collection[str]) -> Converted:
        return Converted(self.model, tuple(sorted(kept)), self._share(kept))


class Fp16Converter(_SixteenBitConverter):
    """Converts to FP16. Nodes that would overflow stay in FP32, or else are rescaled."""

    precision = floats = "fp16"
    dtype = HALF

    @cached_property
    def in_range(self) -> tuple[ir.Model, set[str]]:
        """The FP32 graph, made safe for FP16's range, and the nodes that must stay in FP32."""
        model = self.model.clone()
        clamp_masks(model.graph)
        peaks = measure_peaks(model, self.feeds)
        if "fp32" in self.target.precisions:
            return model, _overflowing(model.graph, peaks)
        rescale(model.graph, peaks)
        return model, set()

    def convert(self, kept: Collection[str]) -> Converted:
        model, overflowing = self.in_range
        PassManager(model := model.clone()).apply(to_fp16(self.target, {*kept, *overflowing}))
        in_fp32 = tuple(fp32_nodes(model.graph))
        return Converted(model, in_fp32, self._share(in_fp32))


class Int8Converter(PrecisionConverter):
    """Converts to INT8 with a calibrated `Quantiser`, and the other nodes to `floats`."""

    precision = "int8"

    def __init__(
        self,
        quantiser: Quantiser,
        target: Target,
        feeds: Feeds,
        floats: str,
        approximations: tuple[str, ...],
    ) -> None:
        super().__init__(quantiser.model, target, feeds)
        self.quantiser, self.floats, self.approximations = quantiser, floats, approximations
        if floats == "fp16":
            clamp_masks(self.model.graph)

    @cached_property
    def peaks(self) -> Peaks:
        """The largest magnitude of each tensor on the calibration samples."""
        return measure_peaks(self.model, self.feeds)

    def convert(self, kept: Collection[str]) -> Converted:
        model, in_fp32 = self.quantiser.convert(kept), []
        if self.floats == "fp16":
            region = int8_region(model.graph)
            overflowing = _overflowing(self.model.graph, self.peaks)
            PassManager(model).apply(to_fp16(self.target, region | overflowing))
            in_fp32 = [name for name in fp32_nodes(model.graph) if name not in region]
        return Converted(model, tuple(in_fp32), self.quantiser.share_in_int8(kept))

    def sensitivities(self) -> list[LayerSensitivity]:
        return self.quantiser.sensitivities


def _overflowing(graph: ir.Graph, peaks: Peaks) -> set[str]:
    return {node.name or "" for node in graph if peaks.overflows(node)}
