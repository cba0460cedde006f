"""Stands in for an OAK-D: its network is the graph beside the blob, emulated.

Messages, output queues, sensor modes and the blob's parser are depthai's own.
"""

import collections
import threading
import time
from pathlib import Path

import cv2
import depthai as dai
import numpy as np
import onnx_ir as ir

from edgeyard.runtimes import emulator
from tests.stand_in import StandIn

ID = "14442C10D13EABCE00"
# An IMX378's modes, and the share of the sensor that each sees.
MODES = {(1920, 1080): (0.95, 0.71), (2028, 1520): (1, 1), (4056, 3040): (1, 1)}
CAMERA_PERIOD_S = 0.002


class Hardware:
    def __init__(self):
        self.booted, self.pipelines, self.addresses = False, [], []
        self.silent, self.gain, self.platform = False, 1, dai.Platform.RVC2
        # How many searches miss it now, and how many will after each restart.
        self.away, self.away_after_closing = 0, 0
        # RGB, as the whole sensor sees it.
        self.scene = np.zeros((96, 128, 3), np.uint8)

    def open(self, info=None):
        self.addresses.append(info and (info.deviceId or info.name))
        self.away -= 1
        if self.booted or self.away >= 0 or self.addresses[-1] not in (None, ID, "10.0.0.7"):
            raise RuntimeError("No available devices")
        self.booted = True
        return Device(_hardware=self, _info=info or dai.DeviceInfo(ID))

    def unplug(self):
        self.pipelines[-1].stop()


class Device(StandIn, real=dai.Device):
    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._hardware.booted, self._hardware.away = False, self._hardware.away_after_closing

    def setMaxReconnectionAttempts(self, count):
        pass

    def getPlatform(self):
        return self._hardware.platform

    def getDeviceId(self):
        return ID

    def getDeviceName(self):
        return "OAK-D"

    def getDeviceInfo(self):
        return self._info

    def getUsbSpeed(self):
        return dai.UsbSpeed.SUPER

    def getDdrMemoryUsage(self):
        memory = dai.MemoryInfo()
        memory.used = 90_000_000
        return memory

    def getChipTemperature(self):
        temperature = dai.ChipTemperature()
        temperature.average = 51.5
        return temperature

    def getConnectedCameraFeatures(self):
        sensor, modes = dai.CameraFeatures(), []
        sensor.socket, sensor.width, sensor.height = dai.CameraBoardSocket.CAM_A, 4056, 3040
        for (width, height), (across, down) in MODES.items():
            modes.append(mode := dai.CameraSensorConfig())
            mode.width, mode.height, mode.maxFps = width, height, 30
            mode.fov = dai.Rect((1 - across) / 2, (1 - down) / 2, across, down)
        sensor.configs = modes
        return [sensor]


class InputQueue(StandIn, real=dai.InputQueue):
    pass


class Input(StandIn, real=dai.Node.Input):
    _reused = False

    def __init__(self):
        self._waiting = dai.MessageQueue("", 3, False)

    def setMaxSize(self, size):
        self._waiting.setMaxSize(size)

    def setBlocking(self, blocking):
        assert not blocking

    def setReusePreviousMessage(self, reuse):
        self._reused = reuse

    def createInputQueue(self, maxSize, blocking):
        return InputQueue(send=self._waiting.send)

    def _take(self):
        if not (self._reused and hasattr(self, "_last")):
            self._last = self._waiting.get()
        return self._last


class Output(StandIn, real=dai.Node.Output):
    def createOutputQueue(self, maxSize, blocking):
        self._queue = dai.MessageQueue("", maxSize, blocking)
        return self._queue

    def link(self, to):
        self._queue = to._waiting


class Camera(StandIn, real=dai.node.Camera):
    def build(self, socket, resolution, fps=None):
        self._mode = resolution
        return self

    def requestOutput(self, size, kind, resize):
        assert resize == dai.ImgResizeMode.STRETCH
        self._size, self._kind, self._out = size, kind, Output()
        return self._out

    def _queues(self):
        return [self._out._queue]

    def _step(self, hardware):
        scene, (across, down) = hardware.scene, MODES[self._mode]
        top, left = (
            round(n * (1 - x) / 2) for n, x in zip(scene.shape, (down, across), strict=False)
        )
        seen = scene[top : len(scene) - top, left : scene.shape[1] - left, ::-1]
        frame = dai.ImgFrame()
        frame.setCvFrame(cv2.resize(seen, self._size, interpolation=cv2.INTER_AREA), self._kind)
        self._out._queue.send(frame)
        time.sleep(CAMERA_PERIOD_S)


class NeuralNetwork(StandIn, real=dai.node.NeuralNetwork):
    def __init__(self):
        self.input, self.inputs, self.out = Input(), collections.defaultdict(Input), Output()

    def setBlobPath(self, path):
        self._blob, model = dai.OpenVINO.Blob(path), ir.load(Path(path).with_name("model.onnx"))
        self._session, self._ports = emulator.session(model), model.graph.inputs

    def setNumInferenceThreads(self, count):
        self._threads = count

    def _queues(self):
        return [self.out._queue, *(x._waiting for x in (self.input, *self.inputs.values()))]

    def _step(self, hardware):
        ports = self._blob.networkInputs
        if self.inputs:
            messages = {name: self.inputs[name]._take() for name in ports}
        else:
            messages = dict.fromkeys(ports, self.input._take())
        feeds = {x.name: np.zeros(x.shape.numpy(), x.dtype.numpy()) for x in self._ports}
        for name, message in messages.items():
            if isinstance(message, dai.NNData):
                assert message.getTensorDatatype(name) == ports[name].dataType
            flat = message.getTensor(name) if isinstance(message, dai.NNData) else message.getData()
            feeds[name][...] = flat.reshape(feeds[name].shape)
        answer = dai.NNData()
        for name, y in self._session.infer(feeds).items():
            answer.addTensor(name, y * hardware.gain, self._blob.networkOutputs[name].dataType)
        if not hardware.silent:
            self.out._queue.send(answer)


class Pipeline(StandIn, real=dai.Pipeline):
    def __init__(self, device):
        self._hardware, self._nodes, self._running = device._hardware, [], []
        self._hardware.pipelines.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def create(self, kind):
        self._nodes.append({dai.node.Camera: Camera, dai.node.NeuralNetwork: NeuralNetwork}[kind]())
        return self._nodes[-1]

    def start(self):
        for node in self._nodes:
            self._running.append(threading.Thread(target=self._run, args=[node], daemon=True))
            self._running[-1].start()

    def _run(self, node):
        try:
            while True:
                node._step(self._hardware)
        except dai.MessageQueue.QueueException:
            pass

    def stop(self):
        for node in self._nodes if self._running else ():
            for queue in node._queues():
                queue.close()
        for thread in self._running:
            thread.join()
