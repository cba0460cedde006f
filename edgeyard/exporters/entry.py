"""`edgeyard.export`. It imports little, so that an unchanged export is answered at once."""

import inspect
import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeyard.bundle import Bundle
from edgeyard.errors import EdgeyardError, first_line, needs_extra
from edgeyard.exporters import cache
from edgeyard.exporters.config import ExportConfig, ProjectOptions, keywords
from edgeyard.exporters.project import UNNAMED, plan
from edgeyard.exporters.sharing import SharedWork, sharing_groups
from edgeyard.storage import folders

log = logging.getLogger("edgeyard")


class BundlesFailed(EdgeyardError):
    """Some of an export's bundles failed. `failures` has their errors, and `bundles` the others."""

    def __init__(self, bundles: dict[str, Bundle], failures: dict[str, Exception]) -> None:
        lines = (f"\n  {name}: {_describe(error)}" for name, error in failures.items())
        super().__init__(
            f"{len(failures)} of {len(failures) + len(bundles)} bundles failed:{''.join(lines)}"
        )
        self.bundles, self.failures = bundles, failures
        self.exit_status = min(getattr(error, "exit_status", 2) for error in failures.values())


def export(model: Any = None, example_inputs: Any = None, **options: Any) -> Any:
    """Turn a module, a model's name or an `.onnx` file into a verified `Bundle` at `out`.

    The keywords are the options of `edgeyard export`. A failure leaves the old bundle as it was.

    With a list as `target`, or a `config` file that has `bundles`, each bundle goes to `out/NAME`
    and the result is a dict of them by name. If some fail, the others are written, and then
    `BundlesFailed` is raised.
    """
    out, configs = plan({"model": model, "example_inputs": example_inputs, **options})
    # Before any work, so that a file which changes meanwhile cannot pass for the one that was read.
    keys = cache.keys_of(configs)
    if UNNAMED in configs:
        key = keys[UNNAMED]
        return cache.restore(key, out) or _build(configs[UNNAMED], key, out, SharedWork())
    return _export_several(configs, keys, out)


def _export_several(
    configs: Mapping[str, ExportConfig], keys: Mapping[str, str | None], out: Path
) -> dict[str, Bundle]:
    done: dict[str, Bundle] = {}
    failures: dict[str, Exception] = {}

    @contextmanager
    def isolated(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.error("%s failed: %s", name, _describe(error))
            traceback.clear_frames(error.__traceback__)  # they hold its graphs
            failures[name] = error

    with folders.staging(out, "export") as scratch:
        for name, key in keys.items():
            with isolated(name):
                if bundle := cache.restore(key, out / name):
                    done[name] = bundle
        waiting = {name: x for name, x in configs.items() if name not in {*done, *failures}}
        for names in sharing_groups(waiting):
            shared = SharedWork(scratch)
            for name in names:
                log.info("Exporting %s", name)
                with isolated(name):
                    done[name] = _build(configs[name], keys[name], out / name, shared)
    done = {name: done[name] for name in configs if name in done}
    if failures:
        raise BundlesFailed(done, failures) from next(iter(failures.values()))
    return done


def _build(config: ExportConfig, key: str | None, out: Path, shared: SharedWork) -> Bundle:
    with needs_extra("export"):
        from edgeyard.exporters import pipeline
    bundle = pipeline.run(config, out, shared)
    if key and key == cache.key_of(config):
        cache.remember(key, bundle)
    return bundle


def _describe(error: Exception) -> str:
    if isinstance(error, EdgeyardError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"


def _parameters() -> Iterable[inspect.Parameter]:
    """For `help` and editors, which would otherwise show only `**options`."""
    first = list(inspect.signature(export).parameters.values())[:2]
    yield from first
    for name, field in (ProjectOptions.model_fields | keywords()).items():
        if name not in (parameter.name for parameter in first):
            yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)


export.__signature__ = inspect.Signature(list(_parameters()))  # type: ignore[attr-defined]
