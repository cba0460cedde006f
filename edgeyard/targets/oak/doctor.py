"""Whether this machine can compile a blob, and open an OAK."""

import os
import platform
from collections.abc import Callable

from edgeyard.benchmarks import sysfs
from edgeyard.reports.doctor import Gap, require, require_export

_MOVIDIUS = "03e7"
_UDEV_STEP = (
    f"""echo 'SUBSYSTEM=="usb", ATTRS{{idVendor}}=="{_MOVIDIUS}", MODE="0666"' | sudo tee """
    "/etc/udev/rules.d/80-movidius.rules && sudo udevadm control --reload-rules && "
    "sudo udevadm trigger"
)


def _export() -> None:
    require_export("oak", "libusb_package")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Gap("the MyriadX compiler is for x86-64 Linux", "export there, and copy the bundle")


def _run() -> str:
    require("oak", "depthai")
    # Read from the kernel: depthai's own search would broadcast on the network.
    vendors = sysfs.find("sys/bus/usb/devices/*/idVendor")
    ports = [path.parent for path in vendors if sysfs.text(path) == _MOVIDIUS]
    if not ports:
        raise Gap("no OAK is on USB", "plug one in, or give a PoE model's address as --device")
    for port in ports:
        bus, number = (sysfs.number(port / name) or 0 for name in ("busnum", "devnum"))
        if not os.access(sysfs.ROOT / f"dev/bus/usb/{bus:03}/{number:03}", os.R_OK | os.W_OK):
            raise Gap(f"this user may not open the OAK on USB port {port.name}", _UDEV_STEP)
    return f"on USB port {', '.join(port.name for port in ports)}"


def checks() -> dict[str, Callable[[], str | None]]:
    """The checks for `edgeyard doctor`."""
    return {"export for oak": _export, "run on oak": _run}
