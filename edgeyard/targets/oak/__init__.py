"""The OAK-D, and other cameras with a MyriadX."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from edgeyard.errors import needs_extra
from edgeyard.options import Options, option
from edgeyard.runtimes.target import Target, operator_set

if TYPE_CHECKING:
    from edgeyard.bundle import Bundle
    from edgeyard.exporters.compiling import Compiled, CompileJob
    from edgeyard.passes.core.manager import Pass
    from edgeyard.runtimes.backend import Backend, Settings

BLOB, NN_ARCHIVE, STAGE_LIST = "model.blob", "model.tar", "stages.json"
MEMORY_BYTES, SHAVES = int(385.82 * 2**20), 16

_OPERATORS = operator_set("""
    Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant Conv
    ConvTranspose DepthToSpace Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements
    GatherND Gemm GlobalAveragePool GlobalMaxPool Greater Identity
    InstanceNormalization LeakyRelu Less Log LRN MatMul Max MaxPool Min Mul Neg Not Pad
    Pow PRelu Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Round
    Sigmoid Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose
    Unsqueeze Where
""")


class OakExportOptions(Options):
    """How the blob is compiled."""

    shaves: int = option("oak: SHAVE cores, from 1 to 16. Default: 6.", "N", 6, ge=1, le=SHAVES)
    compiler: Literal["offline", "blobconverter"] = option(
        "oak: offline (default), or blobconverter, which uploads the model.", "NAME", "offline"
    )
    compiler_url: str | None = option("oak: your own blobconverter server.", "URL")
    timeout: int = option("oak: the compiler's time limit. Default: 900.", "SECONDS", 900, ge=0)


class OakRunOptions(Options):
    """Which OAK runs the bundle."""

    device: str | None = option("oak: an id, USB port or IP address. Default: any free one.", "ID")
    camera: bool = option("oak: start the camera, for `Runner.frames`.", default=False)


class Oak(Target):
    """The bundle holds a blob, which export compiles."""

    def passes(self) -> Iterable[Pass]:
        from edgeyard.targets.oak.narrow_rows import narrow_rows

        return [narrow_rows]

    def compile(self, job: CompileJob) -> Compiled:
        from edgeyard.targets.oak.compile import compile_bundle

        return compile_bundle(job)

    def open_backend(self, bundle: Bundle, settings: Settings) -> Backend:
        with needs_extra("oak"):
            from edgeyard.targets.oak.backend import OakBackend

        return OakBackend(bundle, settings)

    def stages(self, bundle: Bundle) -> Iterable[tuple[str, bool]]:
        from edgeyard.targets.oak.myriad.stage_graph import StageList

        if STAGE_LIST not in bundle.manifest.files:  # blobconverter returns only the blob
            return ()
        stages = StageList.validate_json(bundle.file(STAGE_LIST).read_bytes())
        return [(stage.layer, stage.on_engine) for stage in stages]

    def doctor_checks(self) -> Mapping[str, Callable[[], str | None]]:
        from edgeyard.targets.oak.doctor import CHECKS

        return CHECKS


TARGET = Oak(
    "oak",
    opset=13,
    precisions=("fp16",),
    on_host=False,
    image_layout="bgr-planar",
    operators=_OPERATORS,
    lacks=operator_set("""
        Conv:3-D ConvTranspose:1-D ConvTranspose:3-D MaxPool:indices Resize:antialias Resize:cubic
    """),
    smallest_guard=2.0**-14,
    export_options=OakExportOptions,
    run_options=OakRunOptions,
)
