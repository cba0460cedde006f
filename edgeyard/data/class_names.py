"""Matching the names in a user's labels to a model's classes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from edgeyard.data.tables import name_key


class ClassNames:
    """Finds a class by name, ignoring case and spaces. An ambiguous name matches no class."""

    def __init__(self, names: Sequence[str]) -> None:
        self._count = len(names)
        self._exact, self._loose = _unique(names), _unique(map(name_key, names))
        # A model exported with no --classes has its indices for names.
        self.are_unnamed = all(name == str(index) for index, name in enumerate(names))
        self._are_numbers = all(name.isdecimal() for name in names)

    def by_name(self, name: str) -> int | None:
        """The index of the class of that name."""
        return self._exact.get(name, self._loose.get(name_key(name)))

    def by_name_or_index(self, text: str, decimal_mark: str) -> int | None:
        """The class that `text` names, or else indexes. Numbered classes match only by name."""
        if (named := self.by_name(text)) is not None:
            return named
        try:
            number = float(text.replace(decimal_mark, "."))  # NumPy writes 1 as 1.0e+00
        except ValueError:
            return None
        if not number.is_integer():
            return None
        if self._are_numbers:
            return self.by_name(str(int(number)))
        return int(number) if 0 <= number < self._count else None


def _unique(names: Iterable[str]) -> dict[str, int]:
    listed = list(names)
    counts = Counter(listed)
    return {name: index for index, name in enumerate(listed) if counts[name] == 1}
