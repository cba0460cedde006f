"""The commands that only describe."""

from typing import Annotated

import typer

import edgeyard
from edgeyard.cli import arguments


def models() -> None:
    """List the built-in models."""
    from edgeyard.cli import tables
    from edgeyard.models.builtins import BUILTINS

    tables.print_models(BUILTINS)


def info(
    bundle: arguments.BundlePath,
    explain: Annotated[bool, typer.Option("--explain", help="List the near misses too.")] = False,
) -> None:
    """Show what a bundle holds, and how it was verified."""
    from edgeyard.cli import tables

    tables.print_bundle(edgeyard.Bundle.open(bundle), explain)
