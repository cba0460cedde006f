"""What each target takes. Data only: a target's behaviour is its compile step and its runner."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from edgeyard.errors import InputError
from edgeyard.manifest import ImageLayout


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class Int8Rules:
    """Where Q/DQ goes. Weights are always signed, with a scale for each output channel."""

    # The type and zero point of an activation that can be negative, and of one that cannot.
    signed: tuple[str, int] = ("int8", 0)
    never_negative: tuple[str, int] = ("uint8", 0)
    # Whether a layer runs in INT8 only if its result is quantised too.
    quantised_results: bool = False
    # Whether its kernels keep channels last, and it reorders maps for any other layout.
    channels_last: bool = False
    # Whether some CPUs add its products in pairs, in 16 bits: see `calibration.weight_pairs`.
    saturating_pairs: bool = False
    # What the rest of the graph may compute in. The first is the default.
    floats: tuple[str, ...] = ("fp32",)
    # Whether it also needs a calibration cache, and a graph without Q/DQ to go with it.
    cache: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    opset: int
    # The first is the default.
    precisions: tuple[str, ...]
    # Whether the exporting machine can execute it. If not, the emulator verifies it.
    on_host: bool
    int8: Int8Rules = Int8Rules()
    image_layout: ImageLayout = "rgb-interleaved"
    # Standard operators that it lacks, or only some uses of: see `passes.support.features`.
    lacks: frozenset[str] = frozenset()
    # Where set, the only operators that it has.
    operators: frozenset[str] | None = None
    # Operator sets beside the standard one.
    domains: frozenset[str] = frozenset()
    # Stands in for an added epsilon that FP16 cannot hold. Some hardware takes subnormals for zero.
    smallest_guard: float = 2.0**-24
    memory_bytes: int | None = None
    # The most channels × columns that its convolution engine takes in one go.
    row_elements: int | None = None
    # Its own export options, with their defaults.
    options: Mapping[str, int | str | None] = field(default_factory=dict)


_NO_TENSORRT_HAS = _words("""
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger Det DFT DynamicQuantizeLinear MatMulInteger MaxRoiPool
    MaxUnpool Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    QLinearConv QLinearMatMul SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence
    StringNormalizer TfIdfVectorizer Unique
    DeformConv Einsum Resize:antialias GridSample:5-D MaxPool:indices TopK:3840-or-more
""")
_CAME_AFTER_8_6 = _words("Gelu HardSwish Mish STFT")

JETPACK_OPSETS = {"6.0": 17, "6.1": 20, "6.2": 20, "7.2": 20}

_MYRIAD_OPERATORS = _words("""
    Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant Conv
    ConvTranspose DepthToSpace Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements
    GatherND Gemm GlobalAveragePool GlobalMaxPool Greater Identity
    InstanceNormalization LeakyRelu Less Log LRN MatMul Max MaxPool Min Mul Neg Not Pad
    Pow PRelu Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Round
    Sigmoid Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose
    Unsqueeze Where
""")

TARGETS = {
    target.name: target
    for target in (
        Target(
            "onnxruntime",
            opset=20,
            precisions=("fp32", "int8"),
            on_host=True,
            int8=Int8Rules(
                signed=("uint8", 128),
                quantised_results=True,
                channels_last=True,
                saturating_pairs=True,
            ),
            # Its releases for Python 3.10 have no DeformConv.
            lacks=_words("DeformConv"),
            domains=_words("ai.onnx.ml com.microsoft"),
        ),
        Target(
            "openvino",
            opset=20,
            precisions=("fp32", "bf16", "int8"),
            on_host=True,
            # Its CPU plugin computes a Concat of signed bytes wrongly.
            int8=Int8Rules(
                signed=("uint8", 128),
                channels_last=True,
                saturating_pairs=True,
                floats=("fp32", "bf16"),
            ),
            lacks=_words("Det Resize:antialias GridSample:5-D"),
        ),
        Target(
            "tensorrt",
            opset=JETPACK_OPSETS["6.0"],
            precisions=("fp16", "fp32", "int8"),
            on_host=False,
            int8=Int8Rules(never_negative=("int8", 0), floats=("fp16",), cache=True),
            lacks=_NO_TENSORRT_HAS | _CAME_AFTER_8_6,
            options={"jetpack": "6.0"},
        ),
        Target(
            "oak",
            opset=13,
            precisions=("fp16",),
            on_host=False,
            image_layout="bgr-planar",
            operators=_MYRIAD_OPERATORS,
            lacks=_words("""
                Conv:3-D ConvTranspose:1-D ConvTranspose:3-D MaxPool:indices Resize:antialias
                Resize:cubic
            """),
            smallest_guard=2.0**-14,
            row_elements=16384,
            memory_bytes=int(385.82 * 2**20),
            options={"shaves": 6, "compiler": "offline", "compiler_url": None, "timeout": 900},
        ),
    )
}


def describe(name: str, **options: int | str | None) -> Target:
    """The target of that name, with the options that were given."""
    if name not in TARGETS:
        raise InputError(f"There is no target '{name}'. Choose from {', '.join(TARGETS)}.")
    target = TARGETS[name]
    given = {option: value for option, value in options.items() if value is not None}
    for option in given.keys() - target.options.keys():
        raise InputError(f"The {name} target has no option '{option}'. Leave it out.")
    target = replace(target, options={**target.options, **given})
    if target.options.get("shaves", 1) not in range(1, 17):
        raise InputError("A MyriadX has 16 SHAVE cores. Give --shaves from 1 to 16.")
    if target.options.get("compiler", "offline") not in ("offline", "blobconverter"):
        raise InputError("--compiler is either offline or blobconverter.")
    jetpack = str(target.options.get("jetpack", "6.0"))
    if jetpack not in JETPACK_OPSETS:
        raise InputError(f"--jetpack is one of {', '.join(JETPACK_OPSETS)}, not {jetpack}.")
    if jetpack != "6.0":
        target = replace(target, opset=JETPACK_OPSETS[jetpack], lacks=target.lacks - {"Gelu"})
    return target
