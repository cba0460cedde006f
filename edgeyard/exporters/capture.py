"""PyTorch to ONNX, once. Everything after this works on the graph."""

import ast
import copy
import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import nn
from torch.utils import _pytree as pytree

from edgeyard.bundle import Tensors
from edgeyard.errors import CompileError, InputError, some
from edgeyard.exporters.source import Request, Source, blank
from edgeyard.manifest import TaskSpec, TensorSpec
from edgeyard.models.builtins import BUILTINS
from edgeyard.models.catalog import card_of, create_model
from edgeyard.models.user_code import explain
from edgeyard.tasks import frame_task

OPSET = 20


def torch_source(model: Any, request: Request) -> Source:
    if isinstance(model, str | os.PathLike):
        model = _create(os.fspath(model), request)
    elif not isinstance(model, nn.Module):
        raise InputError(
            f"Cannot export a {type(model).__name__}. Give a module, a name or a path."
        )
    elif request.weights or request.options:
        raise InputError("A module is exported as it is. Give weights and options to create_model.")
    card = card_of(model)
    if card.origin.untrained and not request.untrained:
        raise InputError(_no_weights(card.origin.name))
    origin = card.origin.model_copy(
        update={"untrained": request.untrained and not card.origin.weights_sha256}
    )
    examples = card.example_inputs if request.example_inputs is None else request.example_inputs
    task = request.adjust(_sized_like(card.task, examples))
    if task is not None:
        if card.task and len(task.classes) != len(card.task.classes):
            raise InputError(f"The model has {len(card.task.classes)} classes. Give as many names.")
        call = _FlatCall.for_task(_on_cpu(model), task)
    elif request.inputs:
        call = _FlatCall.for_specs(_on_cpu(model), request.inputs)
    elif examples is not None:
        call = _FlatCall.for_examples(_on_cpu(model), examples)
    else:
        name = next(iter(inspect.signature(model.forward).parameters), "x")
        raise InputError(f"Give the model's inputs: --input {name}:1x3x224x224, or example_inputs.")
    call.evaluate(call.examples)  # learns the outputs, and fails early on a wrong shape
    real = task is None and not request.inputs
    return Source(origin, task, call.capture, call.evaluate, call.examples, real, call.returned_as)


def _create(name: str, request: Request) -> nn.Module:
    options = dict(request.options)
    if request.classes and (name in BUILTINS or name.startswith("timm/")):
        options.setdefault("num_classes", len(request.classes))
    if request.untrained and request.weights:
        raise InputError("Give --weights or --untrained, not both.")
    if request.untrained and name.startswith("timm/"):
        options["pretrained"] = False
    # Seeded, so that two untrained exports agree; forked, so that the caller's stream stays.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return create_model(
            name, request.weights, ema=request.ema, weights_key=request.weights_key, **options
        )


def _no_weights(name: str) -> str:
    other = "--weights own if the callable loads them" if ":" in name else None
    if name in BUILTINS and BUILTINS[name].published:
        other = "--weights published for the authors'"
    ways = ", ".join(filter(None, ["--weights FILE", other]))
    return f"{name} has no weights. Give {ways}, or --untrained to export random ones."


def _sized_like(task: TaskSpec | None, examples: Any) -> TaskSpec | None:
    images = [x for x in pytree.tree_leaves(examples) if np.shape(x)[1:2] == (3,) and x.ndim == 4]
    if task is None or not images:
        return task
    frame = task.frame.model_copy(update={"size": tuple(images[0].shape[2:])})
    return task.model_copy(update={"frame": frame})


def _on_cpu(model: nn.Module) -> nn.Module:
    """The model in FP32 on the CPU, as a copy if it is not that already."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)
    tensors = [*model.parameters(), *model.buffers()]
    if all(t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors):
        return model
    return copy.deepcopy(model).cpu().float()


class _FlatCall(nn.Module):
    """A model with any nesting of arguments and results, as named tensors in and out."""

    def __init__(
        self, model: nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model = model
        self.output_names: list[str] = []
        self.returned_as: dict[str, str] = {}
        try:
            bound = inspect.signature(model.forward).bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"The inputs do not fit the model's forward: {error}.") from None
        self._bound = bound
        leaves, self._tree = pytree.tree_flatten_with_path(dict(bound.arguments))
        self._leaves = [leaf for _, leaf in leaves]
        tensors = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if isinstance(leaf[1], torch.Tensor | np.ndarray)
        }
        self._slots = list(tensors)
        names = _names([path for path, _ in tensors.values()], "input")
        self.examples = {
            name: _array(leaf) for name, (_, leaf) in zip(names, tensors.values(), strict=True)
        }

    @classmethod
    def for_task(cls, model: nn.Module, spec: TaskSpec) -> "_FlatCall":
        task = frame_task(spec)
        inputs = task.source_inputs(task.example())
        image, *others = inputs
        call = cls(model, [inputs[image]], {name: inputs[name] for name in others})
        call.examples, call.output_names = inputs, list(task.output_names)
        return call

    @classmethod
    def for_specs(cls, model: nn.Module, specs: Sequence[TensorSpec]) -> "_FlatCall":
        inputs = {spec.name: blank(spec) for spec in specs}
        signature = inspect.signature(model.forward)
        required = [p for p in signature.parameters.values() if p.default is p.empty]
        takes_one_dict = len(required) == 1 < len(inputs) and str(required[0])[0] != "*"
        if takes_one_dict or inputs.keys() <= signature.parameters.keys():
            return cls.for_examples(model, inputs)
        call = cls(model, list(inputs.values()), {})
        call.examples = dict(zip(inputs, call.examples.values(), strict=True))
        return call

    @classmethod
    def for_examples(cls, model: nn.Module, examples: Any) -> "_FlatCall":
        if not isinstance(examples, Mapping):
            return cls(model, examples if isinstance(examples, tuple | list) else [examples], {})
        try:
            inspect.signature(model.forward).bind(**examples)
        except TypeError:
            return cls(model, [dict(examples)], {})  # the model takes one dict
        return cls(model, [], examples)

    def _call_model(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Any, torch.Tensor]]:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, tensors, strict=True):
            leaves[slot] = tensor
        bound = inspect.BoundArguments(
            self._bound.signature, pytree.tree_unflatten(leaves, self._tree)
        )
        results, _ = pytree.tree_flatten_with_path(self.model(*bound.args, **bound.kwargs))
        return [(path, leaf) for path, leaf in results if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in self._call_model(tensors))

    def evaluate(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            with _evaluating(self.model), torch.no_grad():
                results = self._call_model([torch.tensor(inputs[name]) for name in self.examples])
        except Exception as error:
            shapes = some(f"{name} {list(x.shape)}" for name, x in inputs.items())
            raise InputError(
                f"The model fails on {shapes}: {explain(error)}. Check the inputs' shapes."
            ) from error
        if not results:
            raise InputError(
                "The model returns no tensors. Return one, or a tuple or dict of them."
            )
        if not self.output_names:
            names = _names([path for path, _ in results], "output")
            self.returned_as = {f"{name}_out": name for name in names if name in self.examples}
            self.output_names = [f"{name}_out" if name in self.examples else name for name in names]
        return {name: y.numpy() for name, (_, y) in zip(self.output_names, results, strict=True)}

    def capture(self) -> ir.Model:
        try:
            with _evaluating(self), _quiet():
                program = torch.onnx.export(
                    self,
                    tuple(torch.tensor(example) for example in self.examples.values()),
                    dynamo=True,
                    opset_version=OPSET,
                    custom_translation_table={
                        torch.ops.aten.adaptive_avg_pool2d.default: _adaptive_pool
                    },
                    # Its default rules delete an added 1e-8, and so unguard a division.
                    optimize=False,
                    verbose=False,
                )
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise CompileError(
                f"PyTorch cannot capture the model: {explain(cause)}. Make it pass "
                "torch.export.export: no Python branch may depend on a tensor's values."
            ) from error
        _label(program.model, list(self.examples), self.output_names)
        return program.model


def _array(example: torch.Tensor | np.ndarray) -> np.ndarray:
    tensor = torch.as_tensor(example).detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()


def _names(paths: Sequence[Sequence[Any]], stem: str) -> list[str]:
    """Each tensor's own key where those differ, and otherwise its whole path."""
    parts = [
        [getattr(k, "key", getattr(k, "name", getattr(k, "idx", ""))) for k in path]
        for path in paths
    ]
    parts = [path if path and isinstance(path[0], str) else [stem, *path] for path in parts]
    whole = ["_".join(map(str, path)) for path in parts]
    short = [
        path[-1] if isinstance(path[-1], str) else full
        for path, full in zip(parts, whole, strict=True)
    ]
    return short if len(set(short)) == len(short) else whole


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _adaptive_pool(x: Any, size: Sequence[int]) -> Any:
    """PyTorch would write uneven windows as dozens of gathers. They are two matrix products."""
    sides = list(x.shape)[-2:]
    if len(x.shape) == 4 and list(size) == [1, 1]:
        return op.GlobalAveragePool(x)
    if len(x.shape) == 4 and all(old % new == 0 for old, new in zip(sides, size, strict=True)):
        kernel = [old // new for old, new in zip(sides, size, strict=True)]
        return op.AveragePool(x, kernel_shape=kernel, strides=kernel)
    swap = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
    for old, new in zip(sides[::-1], size[::-1], strict=True):
        pixels, cells = np.ogrid[:old, :new]
        inside = (pixels >= cells * old // new) & (pixels < -(-(cells + 1) * old // new))
        means = ir.tensor((inside / inside.sum(0)).astype(np.float32))
        x = op.Transpose(op.MatMul(x, op.Constant(value=means)), perm=swap)
    return x


def _label(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Name each node after its module, and drop the stack traces, which hold local paths."""
    graph = model.graph
    for index, node in enumerate(graph.all_nodes()):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = ".".join(scopes[-2].split(".")[1:]) if len(scopes) > 1 else ""
        node.name = f"{module}/{node.op_type}_{index}".lstrip("/")
        for number, value in enumerate(node.outputs):
            value.name = value.name and f"{node.name}.out{number}"
    for index, value in enumerate(graph.outputs):
        copied = ir.node(
            "Identity",
            [value],
            outputs=[ir.val(outputs[index], type=value.type, shape=value.shape)],
        )
        graph.append(copied)
        graph.outputs[index] = copied.outputs[0]
    for name, value in zip(inputs, graph.inputs, strict=True):
        value.name = name
