"""Reading the compiler's graph of stages."""

from pathlib import Path
from xml.etree import ElementTree

from pydantic import TypeAdapter

from edgeyard.bundle import Bundle
from edgeyard.manifest import Record
from edgeyard.targets.oak import STAGE_LIST


class Stage(Record):
    """One step of a blob, as the bundle's list holds it."""

    # The tensor that it helps to compute.
    layer: str
    kind: str
    on_engine: bool


StageList = TypeAdapter(list[Stage])


def read_stages(graph: Path) -> list[Stage]:
    """The stages that run, in order. The rest, such as crops and reshapes, move no data."""
    stages = {}
    for layer in ElementTree.parse(graph).iterfind("layers/layer[data]"):
        (facts,) = (data.attrib for data in layer.iterfind("data"))
        kind = facts["primitiveType"]
        stages[int(facts["execOrder"])] = Stage(
            # After the @ come the tile's number and memory addresses, which differ on each run.
            layer=layer.attrib["name"].partition("@")[0],
            kind=kind,
            on_engine=kind.startswith("MyriadXHwOp"),
        )
    return [stages[order] for order in sorted(stages) if order >= 0]


def stored_stages(bundle: Bundle) -> list[tuple[str, bool]]:
    """Each stage's tensor, and whether it is on the neural engine. blobconverter lists none."""
    listing = bundle.file(STAGE_LIST).read_bytes() if STAGE_LIST in bundle.manifest.files else "[]"
    return [(stage.layer, stage.on_engine) for stage in StageList.validate_json(listing)]
