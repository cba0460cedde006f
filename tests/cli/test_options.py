"""A field of an `Options` model is both a keyword and an option of a command."""

import inspect
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from edgeyard.cli.options import with_options
from edgeyard.errors import InputError
from edgeyard.options import Names, Options, Size, numbers, option


class Lens(Options):
    cores: int = option("The number of cores.", "N", 6, ge=1, le=16)
    size: Size | None = option("The frame's size.", "HxW")
    centre: Annotated[tuple[float, float], numbers(2)] | None = option("The centre.", "X,Y")
    tags: Names = option("A tag.", "NAME", (), flag="--tag", repeatable=True)
    table: Path | None = option("A table.", "FILE")
    cache: bool = option("Reuse the result.", default=True)
    dry_run: bool = option("Write nothing.", default=False)


def typed(*words: str) -> dict:
    app, found = typer.Typer(), {}

    @app.command()
    @with_options(Lens)
    def command(name: str, **given) -> None:
        found.update(given)

    assert CliRunner().invoke(app, ["name", *words]).exit_code == 0
    return found


def test_only_what_was_typed_reaches_the_command():
    assert typed() == {}
    assert typed("--cores", "6") == {"cores": "6"}


def test_a_field_may_have_the_name_of_the_commands_keywords():
    assert "cores" in inspect.signature(with_options(Lens)(lambda **cores: None)).parameters


def test_text_and_keywords_give_the_same_options():
    words = "--cores 2 --size 3x4 --centre 1,2.5 --tag a --tag b --table t --no-cache --dry-run"
    assert Lens.parse(**typed(*words.split())) == Lens(
        cores=2, size=(3, 4), centre=(1, 2.5), tags=["a", "b"], table="t", cache=False, dry_run=True
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"coers": 1}, "no option 'coers'. Did you mean 'cores'"),
        ({"cores": 17}, "--cores cannot be 17: it should be less than or equal to 16"),
        ({"centre": "1"}, "--centre cannot be '1': it takes 2 numbers"),
        ({"centre": "1,nan"}, "finite"),
        ({"size": "1x2x3"}, "'1x2x3' is not a size"),
        ({"tags": 3}, "--tag cannot be 3"),
    ],
)
def test_a_wrong_value_gets_one_line(given, message):
    with pytest.raises(InputError, match=message) as caught:
        Lens.parse(**given)
    assert "\n" not in str(caught.value)
