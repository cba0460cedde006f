"""Adding the fields of `Options` models to a command, so that an option is declared once."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from edgeyard.options import Options

Command = Callable[..., None]


def with_options(*models: type[Options], skip: Collection[str] = ()) -> Callable[..., Command]:
    """Give a command an option for each field, unless it is in `skip` or is a parameter already.

    Those that the user typed arrive in its `**keywords`, as text for `Options.parse` to read.
    """

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        own = {name: x for name, x in declared.items() if x.kind != x.VAR_KEYWORD}
        added = {
            name: _parameter(model, name)
            for model in models
            for name in model.model_fields
            if name not in skip and name not in own
        }

        @functools.wraps(command)
        def call(**given: Any) -> None:
            command(**{name: x for name, x in given.items() if x is not None or name not in added})

        parameters = [*own.values(), *added.values()]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {x.name: x.annotation for x in parameters}
        return call

    return decorate


def _parameter(model: type[Options], name: str) -> inspect.Parameter:
    field, flag = model.model_fields[name], model.flag(name)
    shown: Any = field.json_schema_extra or {}
    accepted = (field.annotation, *get_args(field.annotation))
    typed: Any = next((each for each in (bool, Path) if each in accepted), str)
    if shown.get("repeatable"):
        typed = list[typed]
    if field.default is True:
        flag += f"/--no-{flag[2:]}"
    described = typer.Option(
        flag, help=field.description, metavar=shown.get("metavar"), show_default=False
    )
    annotation = Annotated[typed | None, described]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=annotation)
