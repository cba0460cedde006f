"""Walking a module without its own methods, since a user's attribute can shadow those."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each submodule once, with its path."""
    found, seen = [("", model)], {id(model)}
    for path, module in found:
        for name, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append((f"{path}.{name}".lstrip("."), child))
    return found


def parameters(model: nn.Module) -> list[torch.Tensor]:
    """The parameters of the model and all its submodules."""
    owned = (module._parameters.values() for _, module in named_modules(model))
    return [tensor for tensors in owned for tensor in tensors if tensor is not None]


def buffers(model: nn.Module, saved_only: bool = False) -> list[torch.Tensor]:
    """The buffers of the model and all its submodules, or only those in its state dict."""
    return [
        tensor
        for _, module in named_modules(model)
        for name, tensor in module._buffers.items()
        if tensor is not None and not (saved_only and name in module._non_persistent_buffers_set)
    ]


def set_training(model: nn.Module, training: bool) -> None:
    """Call `train()` or `eval()`, or set the flags directly if an attribute shadows those."""
    modules = [module for _, module in named_modules(model)]
    flagged = [module for module in modules if isinstance(module.training, int)]
    hidden = any(vars(module).keys() & {"children", "eval", "train"} for module in modules)
    if hidden or len(flagged) < len(modules):
        for module in flagged:
            module.training = training
    elif training:
        model.train()
    else:
        model.eval()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and restore each submodule's own mode afterwards."""
    modes = [(module, module.training) for _, module in named_modules(model)]
    was_training = model.training is True
    set_training(model, False)
    try:
        yield
    finally:
        if was_training:
            set_training(model, True)
        for module, training in modes:
            module.training = training
