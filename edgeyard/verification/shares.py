"""Reading a share, such as `--margin 5%`, the same way for every option."""

import math

from edgeyard.errors import InputError


def parse_share(given: float | str, option: str, most: float = 1) -> float:
    """As a fraction. `5%` and `5` are five percent. A bare `0.05` is ambiguous."""
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100 * most:
        raise InputError(f"{option} takes a percentage up to {most:.0%}, like 5%, not '{given}'.")
    if not text.endswith("%") and 0 < number < 1:
        raise InputError(
            f"{option} {text} could be a fraction or a percentage. Write {number:g}% or "
            f"{100 * number:g}%."
        )
    return number / 100
