"""Remembering all that a module holds, to see what a call changed and to put it back."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from edgeyard.models.module_tree import evaluating, named_modules

_Container = dict[Any, Any] | list[Any] | deque[Any] | set[Any]
_REGISTRIES = ("_buffers", "_modules", "_parameters")
# A module may point at a trainer or a data set, which are not its state.
_DEEPEST, _LIBRARIES = 4, {*sys.stdlib_module_names, "lightning", "pytorch_lightning", "torch"}


class Snapshot:
    """A module's attributes, buffers, containers and helper objects, as they are now."""

    def __init__(self, model: nn.Module, with_parameters: bool = False) -> None:
        self._with_parameters = with_parameters
        self._containers: list[tuple[str, _Container, Any]] = []
        self._tensors: list[tuple[str, torch.Tensor | np.ndarray, Any]] = []
        modules = named_modules(model)
        self._seen = {id(module) for _, module in modules}
        for path, module in modules:
            self._remember(path, vars(module), 0)

    def _remember(self, path: str, held: Any, depth: int) -> None:
        if id(held) in self._seen or depth > _DEEPEST or isinstance(held, int | float | str):
            return
        self._seen.add(id(held))
        if isinstance(held, torch.Tensor):
            if self._with_parameters or not isinstance(held, nn.Parameter):
                self._tensors.append((path, held, held.detach().clone()))
        elif isinstance(held, np.ndarray):
            self._tensors.append((path, held, held.copy()))
        elif isinstance(held, dict):
            self._containers.append((path, held, dict(held)))
            for key, inner in held.items():
                self._remember(_joined(path, key), inner, depth + 1)
        elif isinstance(held, list | deque | set | tuple):
            if not isinstance(held, tuple):
                self._containers.append((path, held, list(held)))
            for inner in held:
                self._remember(path, inner, depth + 1)
        elif _is_helper(held):
            self._remember(path, vars(held), depth + 1)

    def changes(self) -> list[str]:
        """The paths of the attributes that have changed since."""
        paths = [path for path, tensor, old in self._tensors if not _same(tensor, old)]
        for path, container, old in self._containers:
            paths += _changed_paths(path, container, old)
        return list(dict.fromkeys(paths))

    def advance_counters(self, to: int) -> bool:
        """Set each whole number that has grown since. Returns whether there was one."""
        found = False
        dicts = ((held, old) for _, held, old in self._containers if isinstance(held, dict))
        for container, old in dicts:
            for key, now in container.items():
                if _is_count(now) and _is_count(old.get(key)) and now > old[key]:
                    container[key], found = now * 0 + to, True
        for _, tensor, old in self._tensors:
            if isinstance(tensor, torch.Tensor) and _is_count(tensor) and tensor > old:
                tensor.data, found = torch.full_like(tensor, to), True
        return found

    def restore(self) -> None:
        """Put back whatever differs, in the same objects."""
        for _, tensor, old in self._tensors:
            if _same(tensor, old):
                continue
            if isinstance(tensor, np.ndarray):
                tensor[...] = old
            elif (tensor.shape, tensor.dtype) == (old.shape, old.dtype):
                tensor.data.copy_(old)
            else:
                tensor.data = old.clone()
        for path, container, old in self._containers:
            if _changed_paths(path, container, old):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(old)


@contextmanager
def undisturbed(model: nn.Module, with_parameters: bool = False) -> Iterator[Snapshot]:
    """Put it in eval mode. Afterwards, restore the module and PyTorch's random state."""
    with evaluating(model), torch.random.fork_rng(devices=[]):
        snapshot = Snapshot(model, with_parameters)
        try:
            yield snapshot
        finally:
            snapshot.restore()


def _is_helper(held: Any) -> bool:
    own = type(held).__module__.partition(".")[0] not in _LIBRARIES
    plain = own or isinstance(held, SimpleNamespace | nn.Module)
    return plain and isinstance(getattr(held, "__dict__", None), dict)


def _is_count(held: Any) -> bool:
    if isinstance(held, torch.Tensor):
        return held.numel() == 1 and held.dtype in (torch.int32, torch.int64)
    return type(held) is int


def _joined(path: str, key: Any) -> str:
    return path if key in _REGISTRIES else f"{path}.{key}".lstrip(".")


def _changed_paths(path: str, container: _Container, old: Any) -> list[str]:
    if isinstance(container, dict):
        both = container.keys() & old.keys()
        keys = (k for k in {**old, **container} if k not in both or container[k] is not old[k])
        return [_joined(path, key) for key in keys]
    return [path] * (list(map(id, container)) != list(map(id, old)))


def _same(now: torch.Tensor | np.ndarray, old: Any) -> bool:
    if isinstance(now, np.ndarray):
        return now.tobytes() == old.tobytes()
    if now.layout != torch.strided or now.is_meta:
        return True
    alike = (now.shape, now.dtype) == (old.shape, old.dtype)
    return alike and (torch.equal(now, old) or torch.allclose(now, old, 0, 0, equal_nan=True))
