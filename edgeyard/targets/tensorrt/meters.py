"""NVIDIA's power sensors: a Jetson's rails, and NVML for a desktop GPU."""

import threading
from collections.abc import Iterator

import pynvml

from edgeyard.benchmarks import sysfs
from edgeyard.benchmarks.power.meter import SHORTEST_INTERVAL_S, EnergyCounter, Meter, MeterError
from edgeyard.benchmarks.power.sensors import read_sensor
from edgeyard.errors import format_list

# The rails that add up to a module's power: the Orin NX's and Nano's, then the AGX Orin's.
# Every other rail is fed from one of these, and would count twice.
_MODULE_RAILS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))


class JetsonRails(Meter):
    """The INA3221 monitors on an Orin module."""

    name, sees = "Jetson rails", ("cpu", "gpu")

    def __init__(self) -> None:
        labels = sysfs.find("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in*_label")
        found = {sysfs.text(path): path for path in labels}
        if not found:
            raise MeterError("this is no Jetson with INA3221 rails")
        names = next((rails for rails in _MODULE_RAILS if found.keys() >= set(rails)), None)
        if names is None:
            raise MeterError(f"the rails {format_list(found, 9)} are not those of an Orin")
        self.description = f"the Jetson module's {' + '.join(names)}"
        self._channels = [
            (found[name].parent, found[name].name.removeprefix("in").removesuffix("_label"))
            for name in names
        ]
        update_ms = max(sysfs.number(chip / "update_interval") or 0 for chip, _ in self._channels)
        self.interval_s = max(SHORTEST_INTERVAL_S, update_ms / 1000)
        self.watts()

    def watts(self) -> float:
        return 1e-6 * sum(
            read_sensor(chip / f"in{channel}_input") * read_sensor(chip / f"curr{channel}_input")
            for chip, channel in self._channels
        )

    def readings(self, stop: threading.Event) -> Iterator[float]:
        while not stop.wait(self.interval_s):
            yield self.watts()


class Nvml(EnergyCounter):
    """The driver's count of the energy that the GPUs have used."""

    name, sees = "NVML", ("gpu",)

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            # All of them, since NVML and CUDA number GPUs differently.
            self._gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        except pynvml.NVMLError as error:
            raise MeterError(f"there is no NVML ({error})") from error
        if not count:
            raise MeterError("NVML sees no GPU")
        self.description = f"NVML, {'the GPU alone' if count == 1 else f'{count} GPUs together'}"
        self.joules()

    def joules(self) -> float:
        try:
            return sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._gpus)) / 1000
        except pynvml.NVMLError as error:
            raise MeterError(f"NVML counts no energy here ({error})") from error


def meters() -> list[type[Meter]]:
    """Both, in the order to try them."""
    return [JetsonRails, Nvml]
