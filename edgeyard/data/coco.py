"""Reading objects and prompts from COCO's JSON, and RefCOCO's expressions from beside it."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import numpy as np
from pycocotools import mask as run_lengths
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from edgeyard.data.class_names import ClassNames
from edgeyard.data.data_sets import frames_in
from edgeyard.errors import InputError, first_line, format_list

Id = int | str
_Length = Annotated[FiniteFloat, Field(ge=0)]


class _Image(BaseModel):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None


class _Object(BaseModel):
    id: Id
    image_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, _Length, _Length]
    category_id: int | None = None
    segmentation: Any = None
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str


class _Prompt(BaseModel):
    image_id: Id
    text: str
    annotation_ids: list[Id]
    split: str | None = None


class _Listing(BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category] = []
    prompts: list[_Prompt] = []


class _Sentence(BaseModel):
    sent: str


class _Reference(BaseModel):
    image_id: int
    ann_id: int
    split: str
    sentences: list[_Sentence]


@dataclass(frozen=True)
class Entry:
    """One sample: a frame's objects, or those that one prompt refers to."""

    name: str
    file: Path
    image: _Image
    objects: list[_Object]
    classes: list[int]
    # The auxiliary inputs that the annotations supply.
    inputs: dict[str, Any] = field(default_factory=dict)
    split: str | None = None

    def truth(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Its labels, for a frame of that shape."""
        if (self.image.height or shape[0], self.image.width or shape[1]) != shape[:2]:
            raise InputError(
                f"{self.file} is {shape[0]}x{shape[1]}, and was annotated at "
                f"{self.image.height}x{self.image.width}. Use the frames that were annotated."
            )
        boxes = np.array([each.bbox for each in self.objects], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        truth = {
            "boxes": boxes,
            "classes": np.array(self.classes, int),
            "ignored": np.array([each.iscrowd for each in self.objects], bool),
        }
        if "prompt" in self.inputs and all(each.segmentation for each in self.objects):
            truth["mask"] = np.zeros(shape[:2], np.uint8)
            for each in self.objects:
                truth["mask"] |= self._mask(each, *shape[:2])
        return truth

    def _mask(self, annotation: _Object, height: int, width: int) -> np.ndarray:
        shapes = annotation.segmentation
        try:
            if isinstance(shapes, list):
                shapes = run_lengths.merge(run_lengths.frPyObjects(shapes, height, width))
            elif isinstance(shapes["counts"], list):
                shapes = run_lengths.frPyObjects(shapes, height, width)
            if list(shapes["size"]) != [height, width]:
                raise ValueError("it has another size than its frame")
            return run_lengths.decode(shapes)
        except Exception as error:  # the library raises plain Exception
            raise InputError(
                f"The segmentation of annotation {annotation.id} cannot be read "
                f"({first_line(error)}). "
                "Save it as COCO's polygons or run lengths."
            ) from error


EntryReader = Callable[[Path, _Listing, Path], list[Entry]]


def read_entries(path: Path, read: EntryReader, split: str | None) -> list[Entry]:
    """The samples in a COCO file, or in the one in that folder. Empty if there is none.

    They are sorted by file name, so that neighbouring frames stay together.
    """
    if path.suffix.lower() != ".json":
        usual = filter(Path.is_file, (path / "annotations.json", path / "instances.json"))
        return read_entries(found, read, split) if (found := next(usual, None)) else []
    try:
        listing = _Listing.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not COCO's JSON in UTF-8: {first_line(error, 3)}") from None
    folder = frames_in(path.parent)
    try:
        entries = read(path, listing, folder)
    except KeyError as error:
        raise InputError(f"{path} refers to the id {error}, and lacks it. Add it.") from None
    kept = [entry for entry in entries if split in (None, entry.split)]
    if not kept:
        splits = format_list(sorted({entry.split for entry in entries if entry.split}))
        what = f"split '{split}'. It has {splits}" if split else "samples. Add some"
        raise InputError(f"{path} has no {what}.")
    if missing := sorted(file.name for file in {e.file for e in kept} if not file.is_file()):
        raise InputError(
            f"{path} lists images that {folder} lacks: {format_list(map(repr, missing))}. Add them."
        )
    return sorted(kept, key=lambda entry: entry.file)


def _files(path: Path, folder: Path, images: dict[Id, _Image]) -> dict[Id, Path]:
    # A Windows path splits at either slash.
    files = {
        key: folder / PureWindowsPath(image.file_name.strip()).name for key, image in images.items()
    }
    if len({file.stem for file in files.values()}) < len(files):
        raise InputError(f"{path} lists two images of one name. Give each file its own.")
    return files


def _by_id(path: Path, records: list[Any]) -> dict[Id, Any]:
    indexed = {record.id: record for record in records}
    if len(indexed) < len(records):
        raise InputError(f"{path} uses an id twice. Give each image and annotation its own.")
    return indexed


def _class_indices(path: Path, listing: _Listing, names: Sequence[str]) -> dict[Id | None, int]:
    """The model's class for each category's id."""
    categories, classes = _by_id(path, listing.categories), ClassNames(names)
    found = {key: classes.by_name(category.name) for key, category in categories.items()}
    index: dict[Id | None, int] = {key: n for key, n in found.items() if n is not None}
    unmatched = found.keys() - index.keys()
    if len(set(index.values())) == len(names):  # some tools add an unused parent category
        unmatched &= {each.category_id for each in listing.annotations}
    if unmatched and classes.are_unnamed and len(categories) == len(names):
        index = {key: position for position, key in enumerate(sorted(categories))}
    elif unmatched:
        raise InputError(
            f"{path} has categories that are not the model's classes: "
            f"{format_list(categories[key].name for key in sorted(unmatched))}. The model has "
            f"{format_list(names)}. Rename them, or export it with those names in --classes."
        )
    if len(index) == 1:  # an object then need not name its category
        index[None] = next(iter(index.values()))
    elif any(each.category_id is None for each in listing.annotations):
        raise InputError(f"{path} has an annotation with no category_id. Give each one.")
    return index


def by_image(classes: Sequence[str], path: Path, listing: _Listing, folder: Path) -> list[Entry]:
    """One sample for each image, with all its objects."""
    index = _class_indices(path, listing, classes)
    images, objects = _by_id(path, listing.images), defaultdict(list)
    for each in listing.annotations:
        objects[images[each.image_id].id].append(each)
    return [
        Entry(file.stem, file, images[key], found, [index[each.category_id] for each in found])
        for key, file in _files(path, folder, images).items()
        for found in [objects[key]]
    ]


def by_sentence(path: Path, listing: _Listing, folder: Path) -> list[Entry]:
    """One sample for each prompt, with the objects that it refers to."""
    images, objects = _by_id(path, listing.images), _by_id(path, listing.annotations)
    entries, files = [], _files(path, folder, images)
    for number, prompt in enumerate(listing.prompts or _refcoco_prompts(path)):
        image, meant = images[prompt.image_id], [objects[key] for key in prompt.annotation_ids]
        if not prompt.text.strip() or any(each.image_id != image.id for each in meant):
            raise InputError(f"{path}: prompt {number} is empty, or names another image's object.")
        file = files[image.id]
        name, classes = f"{file.stem}_{number}", [0] * len(meant)
        inputs = {"prompt": prompt.text}
        entries.append(Entry(name, file, image, meant, classes, inputs, prompt.split))
    return entries


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("it names code to run, which edgeyard never does")


def _refcoco_prompts(listing: Path) -> list[_Prompt]:
    # RefCOCO has several splits. Papers report UNC's, and UMD's for RefCOCOg.
    known = (listing.with_name(f"refs({maker}).p") for maker in ("unc", "umd", "google"))
    path = next(filter(Path.is_file, known), None)
    if path is None:
        raise InputError(f"{listing} has no prompts. Add them, or RefCOCO's refs(unc).p beside it.")
    try:
        with path.open("rb") as file:
            stored = _PlainValues(file, encoding="utf-8").load()
        references = TypeAdapter(list[_Reference]).validate_python(stored)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is not RefCOCO's ({first_line(error)}). Copy it again."
        ) from error
    return [
        _Prompt(image_id=ref.image_id, text=said.sent, annotation_ids=[ref.ann_id], split=ref.split)
        for ref in references
        for said in ref.sentences
    ]
