"""The commands that describe the models, a bundle or this machine."""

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
    explain: Annotated[
        bool, typer.Option("--explain", help="Also list the folds that were skipped, and why.")
    ] = False,
) -> None:
    """Show what a bundle holds, and how it was verified."""
    from edgeyard.cli import tables

    tables.print_bundle(edgeyard.Bundle.open(bundle), explain)


def doctor() -> None:
    """Say what this machine can export, run and measure, and how to fix each gap."""
    from edgeyard.cli import tables
    from edgeyard.reports.doctor import examine

    findings = list(examine())
    tables.print_table((x.ability, "yes" if x.works else "no", x.detail) for x in findings)
    steps: dict[str, list[str]] = {}
    for finding in findings:
        if finding.step:
            steps.setdefault(finding.step, []).append(finding.ability)
    for step, abilities in steps.items():  # outside the table, which would fold a long command
        print(f"\nTo fix {'; '.join(abilities)}:\n  {step}")


COMMANDS = {"models": models, "info": info, "doctor": doctor}
