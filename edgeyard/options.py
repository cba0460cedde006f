"""Options that are declared once, for the command line, the keywords and the project file.

Each is a field of an `Options` model, whose type also accepts the text that a user would type.
"""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from edgeyard.errors import InputError, format_list

Self = TypeVar("Self", bound="Options")


def option(
    description: str,
    metavar: str | None = None,
    default: Any = None,
    *,
    flag: str | None = None,
    repeatable: bool = False,
    **limits: Any,
) -> Any:
    """A field with its help line. `flag` replaces `--field-name`; `limits` are pydantic's."""
    shown: dict[str, Any] = {"metavar": metavar, "flag": flag, "repeatable": repeatable}
    return Field(default, description=description, json_schema_extra=shown, **limits)


class Options(BaseModel):
    """An immutable group of options."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    @classmethod
    def parse(cls: type[Self], /, **given: Any) -> Self:
        """Validate what a user gave, or raise a short `InputError`. None means the default."""
        require_known(given, cls.model_fields)
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
            raise cause
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not error["loc"]:
            raise InputError(problem)
        name = str(error["loc"][0])
        if name not in given:
            raise InputError(f"Give {cls.flag(name)}.")
        raise InputError(f"{cls.flag(name)} cannot be {given[name]!r:.80}: {problem}.")

    @classmethod
    def flag(cls, name: str) -> str:
        """How the command line spells a field."""
        shown: Any = cls.model_fields[name].json_schema_extra or {}
        return shown.get("flag") or "--" + name.replace("_", "-")


def require_known(names: Collection[str], known: Collection[str], what: str = "option") -> None:
    """Refuse a name that is not known, and suggest the nearest one that is."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1)
            advice = f"Did you mean '{near[0]}'?" if near else f"Use {format_list(known, 99)}."
            raise InputError(f"There is no {what} '{name}'. {advice}")


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `1x3x224x224`."""
    if not re.fullmatch(r"[1-9]\d*( *[x×X,] *[1-9]\d*)*", text):
        raise InputError(f"'{text}' is not a shape. Write it like 1x3x224x224 or 384x512.")
    return tuple(int(size) for size in re.findall(r"\d+", text))


def _size(given: Any) -> Any:
    if not isinstance(given, str | int):
        return given
    if len(sizes := parse_shape(str(given))) > 2:
        raise InputError(f"'{given}' is not a size. Write HEIGHTxWIDTH, like 384x512.")
    return sizes[0], sizes[-1]


def numbers(count: int) -> BeforeValidator:
    """Lets a tuple of `count` numbers be given as text, with commas between."""

    def split(given: Any) -> Any:
        parts = given.replace(",", " ").split() if isinstance(given, str) else given
        if not hasattr(parts, "__len__") or len(parts) != count:
            raise ValueError(f"it takes {count} numbers with commas between")
        return parts

    return BeforeValidator(split)


# A height and a width: (384, 512), "384x512", or 224 for a square.
Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_size)]
# For a repeatable option: a list of names, or one by itself.
Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
