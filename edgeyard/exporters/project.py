"""From the arguments of one export to the config of each bundle that it writes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeyard.errors import InputError
from edgeyard.exporters.config import DEFAULT_TARGET, ExportConfig, ProjectOptions, keywords
from edgeyard.options import require_known
from edgeyard.runtimes import registry

# The name of the only bundle, which goes to the output folder itself.
UNNAMED = ""


def plan(given: Mapping[str, Any]) -> tuple[Path, dict[str, ExportConfig]]:
    """The output folder, and the validated config of each bundle by its name.

    What the caller gave overrides the project file, its bundles included.
    """
    require_known(given, [*ProjectOptions.model_fields, *keywords()])
    given = {name: value for name, value in given.items() if value is not None}
    project = ProjectOptions.parse(
        **{name: given.pop(name, None) for name in ("config", "bundle", "out")}
    )
    common: dict[str, Any] = {}
    bundles: dict[str, dict[str, Any]] = {}
    if project.config:
        from edgeyard.exporters.project_file import read_project

        common, bundles = read_project(project.config)
    if bundles and "target" in given:
        raise InputError(
            f"The bundles of {project.config} set their own targets. Choose one with --bundle."
        )
    written = common.pop("out", None)
    if not (out := project.out or ProjectOptions.parse(out=written).out):
        raise InputError("Give the folder to write, with -o.")
    if project.bundle and not bundles:
        raise InputError("--bundle picks among the `bundles` of a --config file. Leave it out.")
    targets = (common | given).get("target")
    if targets and isinstance(targets, list | tuple) and not bundles:
        bundles = {name: {"target": name} for name in ProjectOptions.parse(target=targets).target}
        given.pop("target", None)
    configs = _configs(common, bundles or {UNNAMED: {}}, given, project.config)
    require_known(project.bundle, bundles, "bundle")
    return out, {name: x for name, x in configs.items() if name in (project.bundle or configs)}


def _configs(
    common: dict[str, Any],
    bundles: dict[str, dict[str, Any]],
    given: dict[str, Any],
    file: Path | None,
) -> dict[str, ExportConfig]:
    targets, configs = {}, {}
    for name, own in bundles.items():
        with _blaming(file, name):
            target = (common | own | given).get("target")
            if not isinstance(target, str | None):
                raise InputError(f"Give the name of one target, in place of {target!r}.")
            targets[name] = registry.get_target(DEFAULT_TARGET if target is None else target)
    taken = {name: target.export_options.model_fields.keys() for name, target in targets.items()}
    for name, own in bundles.items():
        # A target's option that is set for all bundles applies only to those of that target.
        unused = {"target"}.union(*taken.values()) - taken[name] - (own.keys() - {"target"})
        options = {key: x for key, x in (common | own | given).items() if key not in unused}
        with _blaming(file, name):
            configs[name] = ExportConfig.from_keywords(targets[name], **options)
    return configs


@contextmanager
def _blaming(file: Path | None, bundle: str) -> Iterator[None]:
    """Say in an `InputError` which file and which bundle it is about."""
    try:
        yield
    except InputError as error:
        place = ", ".join(str(x) for x in (file, bundle and f"bundle {bundle}") if x)
        raise InputError(f"{place}: {error}" if place else str(error)) from None
