"""Finding one model's weights among all that a checkpoint holds, and loading them strictly."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edgeyard.errors import InputError, format_list
from edgeyard.models.module_tree import named_modules

State = dict[str, Tensor]
_EMA = re.compile(r"(^|[._])(ema|averaged)([._]|$)", re.IGNORECASE)
_DEEPEST_NESTING = 4


def load_state(model: nn.Module, checkpoint: Any, ema: bool = True, key: str | None = None) -> bool:
    """Load every weight or none. Returns whether they were EMA weights."""
    stored = {_plain(name): tensor for name, tensor in _tensors(checkpoint)}
    if not stored:
        raise InputError(
            "The checkpoint holds no state dict; a whole pickled model needs its code to run. "
            "Save it with torch.save(model.state_dict(), FILE)."
        )
    own_names = {_plain(name): name for name in model.state_dict()}
    wanted = {_plain(name): tensor for name, tensor in model.state_dict().items()}
    prefix, state = _choose(_copies(stored, wanted), ema, key)
    for name, module in named_modules(model):
        if hasattr(module, "fit_state"):  # a position encoding from another input size
            module.fit_state(state, f"{name}.")
    _require_same_tensors(state, wanted)
    model.load_state_dict({own_names[name]: state.get(name, wanted[name]) for name in wanted})
    # Lightning's weight averaging keeps the average in `state_dict`, and the raw weights here.
    averaged = "current_model_state" in checkpoint and prefix.startswith("state_dict.")
    return averaged or bool(_EMA.search(prefix))


def _plain(name: str) -> str:
    """The name without the `_orig_mod.` that `torch.compile` inserts."""
    return re.sub(r"(^|\.)(_orig_mod\.)+", r"\1", name)


def _tensors(node: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Mapping) and depth < _DEEPEST_NESTING:
        for name, value in node.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{name}", value
            else:
                yield from _tensors(value, f"{prefix}{name}.", depth + 1)


def _copies(stored: State, wanted: State) -> dict[str, State]:
    """Each complete copy of the model's weights, by its prefix."""
    needed = {name for name in wanted if not name.endswith("num_batches_tracked")}
    hits: Counter[str] = Counter()
    for name in stored:
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
            hits[name[:start]] += name[start:] in needed
    complete = [prefix for prefix, count in hits.items() if count == len(needed)]
    if not complete:
        raise InputError(_mismatch(_under(hits.most_common(1)[0][0], stored, []), needed, wanted))
    # A sub-module can repeat the layout of a small model, without being a copy of it.
    outermost = [
        prefix
        for prefix in complete
        if not any(
            prefix != other and prefix.startswith(other) and not _EMA.search(prefix[len(other) :])
            for other in complete
        )
    ]
    return {prefix: _under(prefix, stored, outermost) for prefix in outermost}


def _under(prefix: str, stored: State, copies: list[str]) -> State:
    inner = tuple(other for other in copies if other != prefix and other.startswith(prefix))
    return {
        name[len(prefix) :]: tensor
        for name, tensor in stored.items()
        if name.startswith(prefix) and not name.startswith(inner)
    }


def _choose(copies: dict[str, State], ema: bool, key: str | None) -> tuple[str, State]:
    if key is not None:
        prefixes = [prefix for prefix in copies if prefix.startswith(f"{key.rstrip('.')}.")]
    elif any(prefix.startswith("current_model_state.") for prefix in copies):
        prefixes = [prefix for prefix in copies if prefix.startswith("state_dict.") == ema]
    else:
        prefixes = [prefix for prefix in copies if bool(_EMA.search(prefix)) == ema] or [*copies]
    if prefixes and all(_equal(copies[prefixes[0]], copies[other]) for other in prefixes[1:]):
        return prefixes[0], copies[prefixes[0]]
    choices = format_list(prefix.rstrip(".") for prefix in copies)
    raise InputError(f"The checkpoint holds weights under {choices}. Pick one with --weights-key.")


def _equal(first: State, second: State) -> bool:
    return all(torch.equal(first[name], second[name]) for name in first.keys() & second.keys())


def _require_same_tensors(state: State, wanted: State) -> None:
    if any(name not in wanted and not name.endswith("num_batches_tracked") for name in state):
        raise InputError(_mismatch(state, set(), wanted))
    for name in (name for name in wanted if name in state):
        if state[name].shape != wanted[name].shape:
            raise InputError(
                f"'{name}' is {list(state[name].shape)} in the checkpoint and "
                f"{list(wanted[name].shape)} in the model. Check the model's name and variant, "
                "--classes and the --set options."
            )
        if state[name].isnan().any():
            raise InputError(f"'{name}' holds NaN: the training diverged. Use an earlier file.")


def _mismatch(state: State, needed: set[str], wanted: State) -> str:
    missing = [name for name in wanted if name in needed and name not in state]
    extra = [name for name in state if name not in wanted]
    details = f"Missing: {format_list(missing, 3)}. Not in the model: {format_list(extra, 3)}."
    if _folded(training=missing, folded=extra):
        return (
            "The checkpoint was saved after folding, but the model is in training form. Give the "
            f"training checkpoint; export folds it. {details}"
        )
    if _folded(training=extra, folded=missing):
        return (
            "The checkpoint is in training form, but the model was built already folded. Build "
            f"it with its training branches; export folds them. {details}"
        )
    return (
        f"The checkpoint does not fit this model. {details} Check the model's name and its "
        "--set options."
    )


def _folded(training: list[str], folded: list[str]) -> bool:
    """Whether `training` has BatchNorms, and `folded` has only biases in their place."""
    return (
        any(name.endswith("running_var") for name in training)
        and not any(name.endswith("running_var") for name in folded)
        and (not folded or any(name.endswith("bias") for name in folded))
    )
