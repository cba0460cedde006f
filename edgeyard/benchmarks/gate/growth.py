"""Finding the modules that caused a regression."""

from collections.abc import Iterator, Sequence

from edgeyard.benchmarks.gate.verdict import Growth, RunSummary
from edgeyard.benchmarks.profile.records import Block, Profile, grouped

# A block is named if it holds this share of the whole growth.
NOTABLE = 0.15
# Its children are named instead if the notable ones hold this share of the block's growth.
EXPLAINED = 0.6
# Where none is notable, this many of the largest are named.
SPREAD = 3


def grown(sides: Sequence[RunSummary], profiles: Sequence[Profile]) -> list[Growth]:
    """The blocks that grew most. In both arguments, the baseline comes before the candidate.

    With no profiles, only a frame's stages can be named.
    """
    if profiles and all(profile.total.ms for profile in profiles):
        old, new = map(_shared_out, sides, profiles)
        return _holding_growth(old, new, "ms")
    old, new = map(_stages, sides)
    by_macs = _holding_growth(profiles[0].modules, profiles[1].modules, "macs") if profiles else []
    return _holding_growth(old, new, "ms") + by_macs


def _holding_growth(old: Sequence[Block], new: Sequence[Block], measure: str) -> list[Growth]:
    """The innermost blocks in which `measure` grew notably, largest growth first."""

    def size(*blocks: Block) -> float:
        return sum(getattr(block, measure) or 0 for block in blocks)

    def added(pair: Growth) -> float:
        return size(pair.candidate) - size(pair.baseline)

    def growing(path: list[str]) -> list[Growth]:
        before, after = (
            {block.name: block for block in grouped(_below(parts, path), len(path) + 1)}
            for parts in (old, new)
        )
        pairs = (
            Growth(baseline=before.get(name, Block(name=name)), candidate=block)
            for name, block in after.items()
        )
        return sorted((pair for pair in pairs if added(pair) > 0), key=added, reverse=True)

    def notable(path: list[str]) -> list[Growth]:
        least = NOTABLE * (size(*new) - size(*old))
        return [pair for pair in growing(path) if added(pair) >= least]

    def innermost(found: list[Growth]) -> Iterator[Growth]:
        for pair in found:
            parts = notable(pair.candidate.name.split(".")) if pair.baseline.nodes else []
            explained = sum(map(added, parts)) >= EXPLAINED * added(pair)
            yield from innermost(parts) if explained else [pair]

    return sorted(innermost(notable([]) or growing([])[:SPREAD]), key=added, reverse=True)


def _below(parts: Sequence[Block], path: list[str]) -> Iterator[Block]:
    return (part for part in parts if part.name.split(".")[:-1][: len(path)] == path)


def _stages(side: RunSummary) -> list[Block]:
    return [Block(name=f"({stage})", ms=ms) for stage, ms in side.stages_ms.items()]


def _shared_out(side: RunSummary, profile: Profile) -> list[Block]:
    """The frame's stages, with inference shared out among the modules as the profile has it.

    The two profiles ran at different moments, so their own totals would compare the noise.
    """
    scale = side.stages_ms["inference"] / (profile.total.ms or 1)
    return [stage for stage in _stages(side) if stage.name != "(inference)"] + [
        part.model_copy(update={"ms": scale * (part.ms or 0), "slowest_ms": None})
        for part in profile.modules
    ]
