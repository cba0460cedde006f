"""Building a TensorRT engine, on 8.6 to 11 and on TensorRT-RTX. Precision comes from the graph."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from edgeyard import storage
from edgeyard.errors import CompileError, first_line, format_list


@cache
def logger_for(trt: ModuleType) -> Any:
    """One logger for the process, as TensorRT demands. It keeps the errors for our messages."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            # One line for each of the last engine's kernels, if it was built in detail.
            self.kernels: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-9:], message]
            elif ", LayerType: " in message:
                self.kernels += message.splitlines()

    return Logger()


def has_precision_flags(trt: ModuleType) -> bool:
    """Whether it has the FP16 and INT8 flags, as 8.6 and 10 do. Their DLA builds need those."""
    return hasattr(trt.BuilderFlag, "FP16")


def build_engine(
    trt: ModuleType,
    graph: bytes,
    precision: str,
    fp32_nodes: Collection[str] = (),
    configure: Callable[[Any], None] | None = None,
    dla_core: int | None = None,
    calibration: bytes | None = None,
    timing_cache: Path | None = None,
) -> bytes:
    """Parse and build an ONNX graph. `configure` may change the builder's config last.

    `calibration` holds INT8 scales by tensor name, for the releases whose DLA takes no Q/DQ nodes.
    """
    logger, dla = logger_for(trt), dla_core is not None
    logger.errors, logger.kernels = [], []
    builder = trt.Builder(logger)
    flags = trt.NetworkDefinitionCreationFlag
    # 8.6 has no strong typing, and 11 has nothing else.
    typed = hasattr(flags, "STRONGLY_TYPED") and not (dla and has_precision_flags(trt))
    flag = flags.STRONGLY_TYPED if typed else flags.EXPLICIT_BATCH
    network = builder.create_network(1 << int(flag))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        problems = [first_line(str(parser.get_error(index))) for index in range(parser.num_errors)]
        raise CompileError(
            f"TensorRT {trt.__version__} cannot parse the graph: {format_list(problems)}. "
            "Replace that operator, or export for this board's --jetpack."
        )
    config = builder.create_builder_config()
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and only as fine as FP16
    elif not typed:
        config.set_flag(trt.BuilderFlag.FP16)
        if precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
        _pin_to_fp32(trt, network, config, fp32_nodes)
    if dla:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, dla_core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # records where layers run
        if calibration:
            config.int8_calibrator = _calibrator(trt, calibration)
    if configure:
        configure(config)
    timings = _attach_timings(config, timing_cache) if timing_cache else None
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        said = format_list(map(first_line, logger.errors))
        raise CompileError(f"TensorRT {trt.__version__} built no engine: {said}")
    if timing_cache and timings is not None:
        with suppress(OSError), storage.replacing(timing_cache) as scratch:
            scratch.write_bytes(bytes(timings.serialize()))
    return bytes(engine)


def _pin_to_fp32(trt: ModuleType, network: Any, config: Any, names: Collection[str]) -> None:
    """Without strong typing, the builder would be free to run these in FP16 too."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name not in names or layer.type.name in ("QUANTIZE", "DEQUANTIZE"):
            continue
        if layer.get_output(0).dtype == trt.float32:
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)


def _attach_timings(config: Any, path: Path) -> Any:
    """Earlier builds' kernel timings, or an empty cache in place of one that is refused."""
    for stored in (path.read_bytes() if path.exists() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


def _calibrator(trt: ModuleType, calibration: bytes) -> Any:
    major, minor, patch = map(int, trt.__version__.split(".")[:3])
    release = major * (1000 if major < 10 else 10_000) + minor * 100 + patch
    # A cache under another release's header is set aside for a fresh calibration.
    scales = b"TRT-%d-EntropyCalibration2\n%s" % (release, calibration.partition(b"\n")[2])

    class FromCache(trt.IInt8EntropyCalibrator2):  # type: ignore[name-defined]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return scales

        def write_calibration_cache(self, cache: Any) -> None:
            pass

    return FromCache()
