"""The list of a blob's stages, which the compiler gives and the bundle keeps."""

from pydantic import TypeAdapter

from edgeyard.manifest import Record

STAGE_LIST = "stages.json"


class Stage(Record):
    # The tensor that it helps to compute.
    layer: str
    kind: str
    on_engine: bool


StageList = TypeAdapter(list[Stage])
