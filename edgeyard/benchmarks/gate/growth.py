"""Naming the blocks behind a regression."""

from collections.abc import Iterator

from edgeyard.benchmarks.gate.verdict import Growth, Summary
from edgeyard.benchmarks.profile.records import Block, Profile, grouped

# A block is named if it holds this share of the whole growth.
NOTABLE = 0.15
# Its parts are named in its place if the notable ones hold this share of its own.
EXPLAINED = 0.6
# Where none is notable, this many of the largest are named.
SPREAD = 3


def grown(sides: list[Summary], profiles: list[Profile | None]) -> list[Growth]:
    """The innermost blocks that hold the growth, largest first. Lists start with the baseline."""
    old, new = (_parts(side, profile) for side, profile in zip(sides, profiles, strict=True))
    whole = sum(sides[1].stages_ms.values()) - sum(sides[0].stages_ms.values())

    def growing(path: list[str]) -> list[Growth]:
        before, after = (
            {block.name: block for block in grouped(_below(parts, path), len(path) + 1)}
            for parts in (old, new)
        )
        pairs = (
            Growth(baseline=before.get(name, Block(name=name)), candidate=block)
            for name, block in after.items()
        )
        return sorted((pair for pair in pairs if _added(pair) > 0), key=_added, reverse=True)

    def notable(path: list[str]) -> list[Growth]:
        return [pair for pair in growing(path) if _added(pair) >= NOTABLE * whole]

    def innermost(found: list[Growth]) -> Iterator[Growth]:
        for pair in found:
            parts = notable(pair.candidate.name.split(".")) if pair.baseline.nodes else []
            explained = sum(map(_added, parts)) >= EXPLAINED * _added(pair)
            yield from innermost(parts) if explained else [pair]

    return sorted(innermost(notable([]) or growing([])[:SPREAD]), key=_added, reverse=True)


def _below(parts: list[Block], path: list[str]) -> Iterator[Block]:
    return (part for part in parts if part.name.split(".")[:-1][: len(path)] == path)


def _added(pair: Growth) -> float:
    return (pair.candidate.ms or 0) - (pair.baseline.ms or 0)


def _parts(side: Summary, profile: Profile | None) -> list[Block]:
    """The frame's stages, with inference shared out among the modules as the profile has it.

    The two profiles ran at different moments, so their own totals would compare the noise.
    """
    stages = {stage: [Block(name=f"({stage})", ms=ms)] for stage, ms in side.stages_ms.items()}
    if profile and (total := profile.total.ms):
        scale = side.stages_ms["inference"] / total
        stages["inference"] = [
            part.model_copy(update={"ms": scale * (part.ms or 0), "slowest_ms": None})
            for part in profile.modules
        ]
    return [part for parts in stages.values() for part in parts]
