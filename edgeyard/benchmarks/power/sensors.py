"""The meters that a machine has of its own."""

import threading
from collections.abc import Iterator
from pathlib import Path

import pynvml

from edgeyard.benchmarks import sysfs
from edgeyard.benchmarks.power.meter import SHORTEST_INTERVAL_S, Counter, Meter, MeterError
from edgeyard.errors import format_list
from edgeyard.runtimes.backend import Processor

# The rails that add up to a module's power: the Orin NX's and Nano's, then the AGX Orin's.
# Every other rail is fed from one of these, and would count twice.
_MODULE_RAILS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))


def _read(path: Path) -> int:
    if (value := sysfs.number(path)) is None:
        raise MeterError(f"{path} cannot be read. Run: sudo chmod a+r {path}")
    return value


class JetsonRails(Meter):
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
            _read(chip / f"in{channel}_input") * _read(chip / f"curr{channel}_input")
            for chip, channel in self._channels
        )

    def readings(self, stop: threading.Event) -> Iterator[float]:
        while not stop.wait(self.interval_s):
            yield self.watts()


class Rapl(Counter):
    description = "RAPL, the processor package alone"

    def __init__(self) -> None:
        # A package's sub-zones, and the platform's zone, overlap it.
        names = sysfs.find("sys/class/powercap/intel-rapl:*/name")
        zones = [path.parent for path in names if (sysfs.text(path) or "").startswith("package")]
        if not zones:
            raise MeterError("the processor has no RAPL counter")
        self._last = {zone: _read(zone / "energy_uj") for zone in zones}
        self._total = 0

    def joules(self) -> float:
        for zone, before in self._last.items():
            self._last[zone] = now = _read(zone / "energy_uj")
            self._total += (now - before) % _read(zone / "max_energy_range_uj")
        return self._total / 1e6


class Nvml(Counter):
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


_SEEN_BY: dict[Processor, tuple[type[Meter], ...]] = {
    "cpu": (JetsonRails, Rapl),
    "gpu": (JetsonRails, Nvml),
    "camera": (),
}


def sensor_for(processor: Processor) -> Meter:
    reasons = []
    for kind in _SEEN_BY[processor]:
        try:
            return kind()
        except MeterError as reason:
            reasons.append(str(reason))
    why = ", and ".join(reasons) or "an OAK has no power sensor"
    raise MeterError(f"{why}. --meter-command or --meter-port reads an external meter")
