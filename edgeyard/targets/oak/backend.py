"""Running on an OAK-D through depthai 3."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np

from edgeyard import errors
from edgeyard.bundle import Bundle, Tensors
from edgeyard.errors import InputError, first_line, needs_extra
from edgeyard.runtimes.backend import Backend, Settings
from edgeyard.runtimes.probe import probe_problem
from edgeyard.targets.oak import BLOB, MEMORY_BYTES, SHAVES, OakRunOptions

with needs_extra("oak"):
    import depthai as dai

ANSWER_TIMEOUT_S, RESTART_S = 20.0, 30.0
# The camera's image processor keeps 3 of the 16 SHAVE cores.
SHAVES_BESIDE_CAMERA = 13
WARM_UP_ANSWERS, CAMERA_FPS = 5, 30.0
_FAULTS = (RuntimeError, dai.MessageQueue.QueueException)


class OakBackend(Backend):
    """A blob on a device, where it has matched the bundle's probe."""

    processor, exclusive = "camera", True

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        options = OakRunOptions.parse(**settings.options)
        self._bundle, self._with_camera, self._address = bundle, options.camera, options.device
        if options.camera and bundle.manifest.task is None:
            raise InputError(f"{bundle.path} takes no frames. Give it .npz files, not the camera.")
        self._blob = bundle.file(BLOB)
        # The blob lacks the inputs that the graph does not use.
        ports = dai.OpenVINO.Blob(self._blob).networkInputs
        self._types = {name: port.dataType for name, port in ports.items()}
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._owned = ExitStack()
        self._device: Any = None
        self._lost: str | None = None
        self._serve()

    def _most_threads(self, camera: bool) -> int:
        manifest = self._bundle.manifest
        shaves, blob, *each = (
            int(manifest.target_facts[name])
            for name in ("shaves", "blob_bytes", "working_bytes", "input_bytes", "output_bytes")
        )
        fits = blob + 2 * sum(each) <= MEMORY_BYTES
        return 2 if fits and 2 * shaves <= (SHAVES_BESIDE_CAMERA if camera else SHAVES) else 1

    def _open(self) -> Any:
        # One that we have just closed is away until it has restarted.
        deadline = time.monotonic() + (0 if self._device is None else RESTART_S)
        while True:
            try:
                return dai.Device(dai.DeviceInfo(self._address)) if self._address else dai.Device()
            except RuntimeError as error:
                if time.monotonic() >= deadline:
                    raise errors.PrerequisiteError(
                        f"No OAK could be opened ({first_line(error)}). `edgeyard doctor` checks "
                        "the cable and the udev rule; `edgeyard run --emulate` needs no device."
                    ) from error
                time.sleep(0.2)

    def _boot(self, threads: int) -> tuple[Any, Any]:
        """A pipeline, not yet started, and its network. A device takes one for each boot."""
        self._disconnect()
        device = self._open()
        self._owned.callback(device.close)
        self._device, self._lost = device, None
        self._address = self._address or device.getDeviceId()
        device.setMaxReconnectionAttempts(0)  # a silent restart would lose the frames in flight
        if device.getPlatform() != dai.Platform.RVC2:
            raise InputError(f"{self._address} is no MyriadX (RVC2). Choose another --device.")
        self.description = f"depthai {dai.__version__} on {device.getDeviceName()}"
        pipeline = dai.Pipeline(device)
        self._owned.callback(pipeline.stop)
        network = pipeline.create(dai.node.NeuralNetwork)
        network.setBlobPath(self._blob)
        network.setNumInferenceThreads(threads)
        return pipeline, network

    def _serve(self) -> None:
        """Start a pipeline that the host feeds. Camera frames go via the host's preprocessing."""
        self.contexts = self._most_threads(self._with_camera)
        with self._guarded():
            pipeline, network = self._boot(self.contexts)
            # With at most two frames in flight, it neither waits nor drops one.
            self._requests = network.input.createInputQueue(4, False)
            self._answers = network.out.createOutputQueue(4, True)
            if self._with_camera and (task := self._bundle.manifest.task):
                camera, size = _add_camera(pipeline, self._device, task.frame.size)
                view = camera.requestOutput(size, dai.ImgFrame.Type.NV12, dai.ImgResizeMode.STRETCH)
                self._frames = view.createOutputQueue(1, False)
            pipeline.start()
            if problem := probe_problem(self, self._bundle):
                raise errors.VerificationError(
                    f"{self.description} is wrong on the bundle's probe: {problem}. The device "
                    "computes in FP16. If you accept this error, export with a larger --tolerance."
                )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Any failure ends the connection, or a late answer would go to the next frame."""
        try:
            yield
        except BaseException as error:
            self._lost = self._lost or first_line(error)
            self._disconnect()
            if not isinstance(error, _FAULTS):
                raise
            raise errors.DeviceError(
                f"The OAK stopped working ({self._lost}). Check its cable and its power, and load "
                "the bundle again."
            ) from error

    def _next(self, queue: Any) -> Any:
        message = None if self._lost else queue.get(timedelta(seconds=ANSWER_TIMEOUT_S))
        if message is None:
            raise RuntimeError(f"no answer in {ANSWER_TIMEOUT_S:g} s")
        return message

    def _message(self, feeds: Tensors, *names: str) -> Any:
        message = dai.NNData()
        for name in names:
            x = feeds[name]  # depthai takes 1 to 4 dimensions
            message.addTensor(name, x if 0 < x.ndim <= 4 else x.ravel(), self._types[name])
        return message

    def infer(self, feeds: Tensors) -> dict[str, np.ndarray]:
        message = self._message(feeds, *self._types)
        with ExitStack() as turn, self._guarded():
            # Answers come in order, so a caller queues for its answer before the next may send.
            with self._sending:
                self._requests.send(message)
                turn.enter_context(self._receiving)
            answer = self._next(self._answers)
        return {
            spec.name: answer.getTensor(spec.name).astype(spec.dtype).reshape(spec.shape)
            for spec in self._bundle.manifest.outputs
        }

    def frames(self) -> Iterator[np.ndarray]:
        if not self._with_camera:
            yield from super().frames()
        while True:
            with self._guarded():
                frame = self._next(self._frames).getCvFrame()
            yield np.ascontiguousarray(frame[..., ::-1])

    def device_facts(self) -> dict[str, Any]:
        with self._guarded():
            device = self._device
            by_cable = device.getDeviceInfo().protocol != dai.XLinkProtocol.X_LINK_TCP_IP
            return {
                "name": f"{device.getDeviceName()} {device.getDeviceId()}",
                "memory_mb": device.getDdrMemoryUsage().used / 1e6,
                "link_speed": f"USB {device.getUsbSpeed().name}" if by_cable else "Ethernet",
                "temperature_c": device.getChipTemperature().average,
            }

    def time_from_camera(self, feeds: Tensors, answers: int) -> tuple[float, float] | None:
        """As the eWaSR paper does: latency with one thread and a queue of one, FPS with two."""
        if (task := self._bundle.manifest.task) is None:
            return None
        alone, together = (
            self._mean_gap(feeds, task.frame.size, answers, threads)
            for threads in (1, self._most_threads(camera=True))
        )
        self._serve()
        return 1000 * alone, 1 / together

    def _mean_gap(self, feeds: Tensors, size: tuple[int, int], answers: int, threads: int) -> float:
        """Seconds between answers, with the sensor wired to the network on the device."""
        with self._guarded():
            pipeline, network = self._boot(threads)
            camera, _ = _add_camera(pipeline, self._device, size)
            image = network.inputs["image"]
            image.setMaxSize(1)
            image.setBlocking(False)
            planar, stretched = dai.ImgFrame.Type.BGR888p, dai.ImgResizeMode.STRETCH
            camera.requestOutput(size[::-1], planar, stretched).link(image)
            further = {}
            for name in self._types.keys() - {"image"}:
                network.inputs[name].setReusePreviousMessage(True)
                further[name] = network.inputs[name].createInputQueue(1, False)
            queue = network.out.createOutputQueue(1, True)
            pipeline.start()
            for name, requests in further.items():
                requests.send(self._message(feeds, name))
            times = []
            for _ in range(WARM_UP_ANSWERS + answers):
                self._next(queue)
                times.append(time.perf_counter())
        return (times[-1] - times[WARM_UP_ANSWERS - 1]) / answers

    def _disconnect(self) -> None:
        with suppress(*_FAULTS):  # it may be gone already
            self._owned.pop_all().close()

    def close(self) -> None:
        with self._sending, self._receiving:
            self._lost = "it was closed"
            self._disconnect()


def _add_camera(pipeline: Any, device: Any, size: tuple[int, int]) -> tuple[Any, tuple[int, int]]:
    """The colour camera's node, set to its whole field of view.

    Also returns the smallest (width, height) of the sensor's shape that covers `size`.
    """
    socket = dai.CameraBoardSocket.CAM_A
    sensor = next((x for x in device.getConnectedCameraFeatures() if x.socket == socket), None)
    if sensor is None:
        raise errors.PrerequisiteError(
            "This OAK has no camera on CAM_A. Give it frames from files."
        )

    def area(mode: Any) -> int:
        return mode.width * mode.height

    def sees_all(mode: Any) -> bool:
        view = mode.fov.denormalize(sensor.width, sensor.height)
        return (int(view.width), int(view.height)) == (sensor.width, sensor.height)

    # Left alone, depthai may pick a mode that crops the sensor, such as 1080p.
    whole = [mode for mode in sensor.configs if sees_all(mode)] or [max(sensor.configs, key=area)]
    enough = [mode for mode in whole if mode.height >= size[0] and mode.width >= size[1]]
    mode = min(enough, key=area) if enough else max(whole, key=area)
    camera = pipeline.create(dai.node.Camera)
    camera.build(socket, (mode.width, mode.height), min(CAMERA_FPS, mode.maxFps))
    covering = max(size[1], size[0] * mode.width / mode.height)
    width = min(32 * math.ceil(round(covering) / 32), mode.width // 32 * 32)
    return camera, (width, 2 * round(width * mode.height / mode.width / 2))
