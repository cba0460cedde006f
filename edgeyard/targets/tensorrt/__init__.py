"""TensorRT, on a Jetson or a desktop GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from edgeyard.errors import InputError, format_list
from edgeyard.options import Options, option
from edgeyard.runtimes.target import Int8Rules, Target, operator_set

if TYPE_CHECKING:
    from edgeyard.benchmarks.power.meter import Meter
    from edgeyard.benchmarks.results import Device
    from edgeyard.bundle import Bundle
    from edgeyard.exporters.compiling import Compiled, CompileJob, VariantJob
    from edgeyard.manifest import Accuracy, Manifest
    from edgeyard.runtimes.backend import Backend, Settings

CALIBRATION_CACHE, DLA_GRAPH = "calibration.cache", "dla.onnx"
CUDA_RUNTIMES = "usr/local/cuda/lib64/libcudart.so.*"
JETPACK_OPSETS = {"6.0": 17, "6.1": 20, "6.2": 20, "7.2": 20}

_NO_TENSORRT_HAS = operator_set("""
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger Det DFT DynamicQuantizeLinear MatMulInteger MaxRoiPool
    MaxUnpool Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    QLinearConv QLinearMatMul SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence
    StringNormalizer TfIdfVectorizer Unique
    DeformConv Einsum Resize:antialias GridSample:5-D MaxPool:indices TopK:3840-or-more
""")
_CAME_AFTER_8_6 = operator_set("Gelu HardSwish Mish STFT")


class TensorRtExportOptions(Options):
    """Which TensorRT the graph must suit."""

    jetpack: str = option("tensorrt: the JetPack, 6.0 (default), 6.1, 6.2 or 7.2.", "V", "6.0")

    @field_validator("jetpack", mode="before")
    @classmethod
    def _is_known(cls, given: object) -> str:
        if str(given) not in JETPACK_OPSETS:
            raise InputError(f"--jetpack is one of {', '.join(JETPACK_OPSETS)}, not {given}.")
        return str(given)


class TensorRtRunOptions(Options):
    """Where on a Jetson the engine runs."""

    dla: int | None = option("tensorrt: run on this DLA core, with GPU fallback.", "N")


def fallback_note(core: int, layers: tuple[str, ...]) -> str:
    """A sentence on the layers of a DLA engine that run on the GPU."""
    if not layers:
        return f"Every layer runs on DLA {core}."
    return f"These layers fell back from DLA {core} to the GPU: {format_list(layers, len(layers))}"


class TensorRt(Target):
    """The bundle holds the graph, and each GPU builds its own engine from it."""

    def configured(self, /, **given: Any) -> Target:
        target = super().configured(**given)
        if (jetpack := target.options.jetpack) == "6.0":
            return target
        return replace(target, opset=JETPACK_OPSETS[jetpack], lacks=target.lacks - {"Gelu"})

    def is_cacheable(self) -> bool:
        return not (sys.modules.get("tensorrt") or find_spec("tensorrt"))

    def add_variants(self, job: VariantJob) -> Compiled:
        from edgeyard.targets.tensorrt.dla import add_dla_graph

        return add_dla_graph(job)

    def compile(self, job: CompileJob) -> Compiled:
        from edgeyard.targets.tensorrt.compile import compile_bundle

        return compile_bundle(job)

    def summary_rows(
        self, manifest: Manifest, describe: Callable[[Accuracy], str]
    ) -> Iterator[tuple[str, str]]:
        if (dla := manifest.dla) and dla.accuracy and dla.outcome == "holds":
            yield "On a DLA", f"expect {describe(dla.accuracy)} (emulated)"
        elif dla:
            yield "On a DLA", f"not offered: with every tensor in INT8, {dla.outcome} (emulated)"

    def open_backend(self, bundle: Bundle, settings: Settings) -> Backend:
        from edgeyard.targets.tensorrt.backend import TensorRtBackend

        return TensorRtBackend(bundle, settings)

    def build(self, bundle: Bundle, settings: Settings) -> str:
        from edgeyard.targets.tensorrt.backend import build_ahead

        return build_ahead(bundle, settings)

    def device_notes(self, device: Device) -> Iterator[str]:
        if device.dla_core is not None:
            yield fallback_note(device.dla_core, device.fell_back)

    def meters(self) -> Iterable[type[Meter]]:
        from edgeyard.targets.tensorrt.meters import JetsonRails, Nvml

        return JetsonRails, Nvml

    def board_facts(self) -> Mapping[str, Any]:
        from edgeyard.targets.tensorrt.jetson import board_facts

        return board_facts()

    def board_requirements(self, files: Iterable[str]) -> Iterable[str]:
        from edgeyard.targets.tensorrt.jetson import cuda_bindings_for

        return [cuda_bindings_for(files)]

    def doctor_checks(self) -> Mapping[str, Callable[[], str | None]]:
        from edgeyard.targets.tensorrt.doctor import checks

        return checks()


TARGET = TensorRt(
    "tensorrt",
    opset=JETPACK_OPSETS["6.0"],
    precisions=("fp16", "fp32", "int8"),
    on_host=False,
    int8=Int8Rules(never_negative=("int8", 0), floats=("fp16",)),
    lacks=_NO_TENSORRT_HAS | _CAME_AFTER_8_6,
    has_profiler=True,
    export_options=TensorRtExportOptions,
    run_options=TensorRtRunOptions,
    board_files=(CUDA_RUNTIMES,),
)
