"""The error of a device that is present, as opposed to one that is missing."""

from edgeyard.errors import EdgeyardError


class DeviceError(EdgeyardError):
    """A device that was opened has failed.

    Only a `PrerequisiteError` means that a device or its library is absent, so only that may
    become "not checked" or "not timed".
    """
