"""A profile's blocks as rows of text, for the terminal and the report."""

from collections.abc import Callable, Iterable

from edgeyard.benchmarks.profile.records import Block


def label(block: Block, listed: Iterable[Block]) -> str:
    """The block's name, marked where its children have rows of their own."""
    is_split = any(other.name.startswith(f"{block.name}.") for other in listed)
    return f"{block.name} (own nodes)" if is_split else block.name


def columns(total: Block) -> dict[str, Callable[[Block], str]]:
    """Each column's heading, and the function that fills it. Absent figures have no column."""
    found: dict[str, Callable[[Block], str]] = {
        "Nodes": lambda block: str(block.nodes),
        "Parameters": lambda block: f"{block.parameters:,}",
        "MACs": lambda block: f"{block.macs:,}",
    }
    if whole := total.ms:
        found["ms"] = lambda block: f"{block.ms or 0:.3f}"
        found["Share"] = lambda block: f"{(block.ms or 0) / whole:.1%}"
        found["Slowest layer ms"] = lambda block: f"{block.slowest_ms or 0:.3f}"
    if total.stages_on_engine is not None:
        found["Stages on the engine"] = lambda block: str(block.stages_on_engine)
        found["Off it"] = lambda block: str(block.stages_off_engine)
    return found
