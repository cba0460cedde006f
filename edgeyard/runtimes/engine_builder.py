"""Building a TensorRT engine, on 8.6 to 11 and on TensorRT-RTX. Precision comes from the graph."""

from collections.abc import Callable, Collection
from functools import cache
from types import ModuleType
from typing import Any

from edgeyard.errors import CompileError, gist, some


@cache
def logger_for(trt: ModuleType) -> Any:
    """One logger for the process, as TensorRT demands. It keeps the errors for our messages."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-9:], message]

    return Logger()


def build_engine(
    trt: ModuleType,
    graph: bytes,
    precision: str,
    fp32_nodes: Collection[str] = (),
    configure: Callable[[Any], None] | None = None,
) -> bytes:
    logger = logger_for(trt)
    logger.errors = []
    builder = trt.Builder(logger)
    flags = trt.NetworkDefinitionCreationFlag
    # 8.6 has no strong typing, and 11 has nothing else.
    typed = hasattr(flags, "STRONGLY_TYPED")
    network = builder.create_network(
        1 << int(flags.STRONGLY_TYPED if typed else flags.EXPLICIT_BATCH)
    )
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        problems = [gist(str(parser.get_error(index))) for index in range(parser.num_errors)]
        raise CompileError(
            f"TensorRT {trt.__version__} cannot parse the graph: {some(problems)}. Replace that "
            "operator, or export for this board's --jetpack."
        )
    config = builder.create_builder_config()
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and only as fine as FP16
    elif not typed:
        config.set_flag(trt.BuilderFlag.FP16)
        # Without strong typing, the builder would be free to run these in FP16 too.
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.name in fp32_nodes:
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
                layer.precision = trt.float32
                layer.set_output_type(0, trt.float32)
    if configure:
        configure(config)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise CompileError(
            f"TensorRT {trt.__version__} built no engine: {some(map(gist, logger.errors))}"
        )
    return bytes(engine)
