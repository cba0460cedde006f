"""The base of every fake of a vendor's class."""


class StandIn:
    """Has no public name that `real` lacks. Its own state is under names that start with `_`."""

    # Names that only other releases of the real library have.
    _elsewhere = ()

    def __init_subclass__(cls, real):
        cls._real = real
        for name in vars(cls):
            cls._require(name)

    @classmethod
    def _require(cls, name):
        known = name.startswith("_") or name in cls._elsewhere or hasattr(cls._real, name)
        assert known, f"{cls._real.__name__} has no {name}"

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def __setattr__(self, name, value):
        self._require(name)
        super().__setattr__(name, value)
