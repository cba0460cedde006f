"""An OAK's colour camera, set to its whole field of view."""

import math
from typing import Any

from edgeyard.errors import PrerequisiteError, needs_extra

with needs_extra("oak"):
    import depthai as dai

FPS = 30.0


def add_camera(pipeline: Any, device: Any, size: tuple[int, int]) -> tuple[Any, tuple[int, int]]:
    """The node, and the smallest (width, height) of the sensor's shape that covers `size`."""
    socket = dai.CameraBoardSocket.CAM_A
    sensor = next((x for x in device.getConnectedCameraFeatures() if x.socket == socket), None)
    if sensor is None:
        raise PrerequisiteError("This OAK has no camera on CAM_A. Give it frames from files.")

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
    camera.build(socket, (mode.width, mode.height), min(FPS, mode.maxFps))
    covering = max(size[1], size[0] * mode.width / mode.height)
    width = min(32 * math.ceil(round(covering) / 32), mode.width // 32 * 32)
    return camera, (width, 2 * round(width * mode.height / mode.width / 2))
