"""Categories of ONNX operators, by name. Passes, calibration and the emulator build on these."""

Q, DQ = "QuantizeLinear", "DequantizeLinear"
QDQ = frozenset({Q, DQ})

# These change only the shape, and leave the elements in their order.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
VIEWS = RESHAPES | {"Identity"}
# These copy some or all elements of their first input, possibly in another order.
GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
SELECTIONS = GATHERS | {"Slice", "Split", "Transpose"}
# The common operators that move data and compute nothing.
DATA_MOVEMENT = VIEWS | {"Gather", "Slice", "Split", "Transpose"}

POOLS = frozenset({"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"})
REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"})
ACTIVATIONS = frozenset(
    {"Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu"}
    | {"Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"}
)
# These multiply their first input by their second, and add up the products.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
WEIGHTED = PRODUCTS | {"DeformConv"}
