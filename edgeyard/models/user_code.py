"""Building a model from the user's own Python."""

import importlib
import importlib.util
import operator
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from edgeyard.errors import InputError, first_line


def call_factory(name: str, options: dict[str, Any]) -> tuple[nn.Module, Any]:
    """Call `FILE.py:callable` or `package.module:callable` for a module and its example inputs."""
    location, _, attribute = name.rpartition(":")
    try:
        made = operator.attrgetter(attribute)(_import(location))
        if not isinstance(made, nn.Module):
            made = made(**options)
    except Exception as error:
        raise InputError(f"{name} failed: {explain(error)}. Fix it, and export again.") from error
    model, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{name} gave a {type(model).__name__}. Return a torch.nn.Module, or a pair of one "
            "and its example inputs."
        )
    return model, examples


def explain(error: BaseException) -> str:
    """Describe an error in the user's code, with the last line of that code in its traceback."""
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not Path(frame.filename).is_relative_to(Path(__file__).parents[1])
        and not Path(frame.filename).is_relative_to(sys.base_prefix)
        and "site-packages" not in frame.filename
    ]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}{place}"


def _import(location: str) -> ModuleType:
    # As under `python FILE.py` and `python -m`, the user's code can import its neighbours.
    path = Path(location).resolve()
    for folder in [Path.cwd(), *([path.parent] if location.endswith(".py") else [])]:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    if not location.endswith(".py"):
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"edgeyard_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
