"""Profiling a bundle by the modules that its nodes came from."""

import logging
from collections.abc import Iterator
from typing import Any

from edgeyard.benchmarks.machine import environment
from edgeyard.benchmarks.profile.attribution import Kernel, module_of, modules_of
from edgeyard.benchmarks.profile.profilers import MOST_RUNS, PROFILERS, Timed
from edgeyard.benchmarks.profile.records import NO_MODULE, Block, Profile, grouped
from edgeyard.benchmarks.profile.stages import STAGE_LIST, StageList
from edgeyard.benchmarks.result_files import PathLike
from edgeyard.bundle import GRAPH, Bundle
from edgeyard.errors import InputError, PrerequisiteError
from edgeyard.runtimes.backend import Settings

log = logging.getLogger("edgeyard")


def profile(
    bundle: PathLike, threads: int | None = None, runs: int | None = None, dla: int | None = None
) -> Profile:
    """Time, MACs and parameters by module. Where the target cannot be timed, it says why."""
    if not 0 < (1 if runs is None else runs) <= MOST_RUNS or (threads is not None and threads < 1):
        raise InputError(f"Give --runs from 1 to {MOST_RUNS}, and --threads of 1 or more.")
    opened = Bundle.open(bundle)
    manifest = opened.manifest
    if not manifest.layers:
        raise InputError(f"{opened.path} does not list its layers. Export it again.")
    log.info("Profiling %s", opened.path)
    parts = [
        Block(name=module_of(layer), nodes=1, macs=layer.macs, parameters=layer.parameters)
        for layer in manifest.layers
    ]
    if STAGE_LIST in manifest.files:
        parts = _counting_from_zero(parts, "stages_on_engine", "stages_off_engine")
        parts += _stages(opened)
    how: dict[str, Any]
    try:
        timed = _time(opened, Settings(threads, dla=dla), runs)
    except PrerequisiteError as error:
        how = {"not_timed": str(error)}
    else:
        how = {"runtime": timed.runtime, "threads": timed.threads, "runs": timed.runs}
        parts = _counting_from_zero(parts, "ms", "slowest_ms")
        modules = modules_of(list(timed.ms), manifest.layers)
        for name, ms in zip(modules, timed.ms.values(), strict=True):
            parts.append(Block(name=name, ms=ms, slowest_ms=ms))
    return Profile(
        environment=environment(),
        bundle=opened.name,
        bundle_id=manifest.id,
        model=manifest.model,
        graph_sha256=manifest.files[GRAPH],
        target=manifest.target,
        precision=manifest.precision,
        modules=tuple(sorted(grouped(parts), key=lambda block: block.name == NO_MODULE)),
        **how,
    )


def _time(bundle: Bundle, settings: Settings, runs: int | None) -> Timed:
    target = bundle.manifest.target
    if target not in PROFILERS:
        raise PrerequisiteError(f"The {target} target has no profiler.")
    return PROFILERS[target](bundle, settings, runs)


def _counting_from_zero(parts: list[Block], *fields: str) -> list[Block]:
    return [part.model_copy(update=dict.fromkeys(fields, 0)) for part in parts]


def _stages(bundle: Bundle) -> Iterator[Block]:
    stages = StageList.validate_json(bundle.file(STAGE_LIST).read_bytes())
    modules = modules_of([Kernel(stage.layer) for stage in stages], bundle.manifest.layers)
    for name, stage in zip(modules, stages, strict=True):
        on = int(stage.on_engine)
        yield Block(name=name, stages_on_engine=on, stages_off_engine=1 - on)
