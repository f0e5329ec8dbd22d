"""Record a model's torch calls as a graph, by running it once.

Whatever does not depend on the input is computed there and then, so derived weights become constants.
Sizes stay symbolic, and where Python code branches on one the graph gets a check. `torch.export` cannot
tell such a branch from the assumptions that its own shape rules make, and takes far longer.
"""

import dataclasses
import inspect
import operator
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..common import ReparamError
from .axes import fixed_axes, from_end
from .nodes import Facts, add_check, erase_unused, facts, is_constant, op_name, set_facts
from .traced_numbers import TracedNumber, plain, traced_number

_VALUE_READS = frozenset({
    "__array__", "__bool__", "__complex__", "__contains__", "__dlpack__", "__float__", "__index__", "__int__",
    "allclose", "equal", "is_nonzero", "item", "numpy", "tolist",
})  # fmt: skip
_SIZE_READS = frozenset({"shape", "size", "__len__", "numel", "nelement", "stride"})
_RANK_READS = frozenset({"shape", "size", "dim", "ndim", "ndimension"})
_CASTS_TO_ONE_TYPE = frozenset({"float", "double", "half", "bfloat16"})
_CASTS = _CASTS_TO_ONE_TYPE | {"to", "type", "type_as", "cpu", "cuda"}
_FACTORIES = (torch.empty, torch.ones, torch.rand, torch.randn, torch.zeros)
_SPLITS = {"unbind": 1, "chunk": 2, "split": 2}  # where each takes its `dim`


def trace(model: nn.Module, inputs: Sequence[Tensor]) -> Graph:
    """The graph of `model(*inputs)`. The model is spent: it keeps hooks, and lends the graph its weights."""
    tensors = [*model.parameters(), *inputs]
    tracer = _Tracer(next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0)))
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise ReparamError(f"Cannot trace {path or 'the model'}: it is TorchScript. Use its Python original.")
        tracer.follow(module, path)
    inputs = [tensor.clone() for tensor in inputs]
    for name, tensor in zip(_input_names(model, len(inputs)), inputs, strict=True):
        tracer.track(tensor, tracer.graph.placeholder(name))
    try:
        with tracer:
            output = model(*inputs)
        tracer.graph.output(tracer.result(output))
    except ReparamError:
        raise
    except Exception as error:
        raise ReparamError(f"Cannot trace the model: {type(error).__name__}: {error}") from error
    finally:
        tracer.finished = True
    erase_unused(tracer.graph.nodes)
    return tracer.graph


def leaves(value: Any) -> list[Any]:
    """Everything inside nested tuples, lists, dictionaries, slices and dataclasses."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else [value]


def _input_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"input_{at}" for at in range(count)]


def _model_line() -> str:
    """The line of the model's own code that is running."""
    libraries = Path(__file__).parent, Path(torch.__file__).parent
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        path = Path(frame.f_code.co_filename)
        if not any(map(path.is_relative_to, libraries)):
            return f"{path.name}:{line}"
    return "an unknown line"


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    dense = one.layout == other.layout == torch.strided
    return dense and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


class _Tracer(TorchFunctionMode):
    """While it is entered, every torch call passes through `__torch_function__`."""

    def __init__(self, typical: Tensor) -> None:
        super().__init__()
        self.graph = Graph()
        self.finished = False
        self._nodes = WeakIdKeyDictionary()  # tensors that depend on the input
        self._constants: dict[tuple[int, int], tuple[Tensor, Node]] = {}
        self._callers = [("", False)]  # each running module's path, and whether it is a layer
        self._rank_varies = False
        # Moves with the fused model's `.to()`, and stands in for any dtype or device that the code names.
        self._anchor = nn.Parameter(typical.new_empty(0), requires_grad=False)

    def follow(self, module: nn.Module, path: str) -> None:
        """Name the calls that this module makes after it."""

        def leave(*_: Any) -> None:
            self._callers.pop()

        caller = (path, isinstance(module, nn.modules.conv._ConvNd | nn.Linear))
        module.register_forward_pre_hook(lambda *_: self._callers.append(caller))
        module.register_forward_hook(leave)

    def track(self, tensor: Tensor, node: Node) -> None:
        """From now on, `node` stands for `tensor`."""
        known = facts(node)
        known.shape, known.dtype, known.device = tuple(tensor.shape), tensor.dtype, tensor.device
        known.fixed = fixed_axes(node)
        self._nodes[tensor] = node

    def calculate(self, function: Callable[..., Any], *numbers: Any) -> Any:
        value = function(*plain(numbers))
        if self.finished:  # a number that outlived the trace, in some cache of the model's
            return value
        return traced_number(value, self.graph.call_function(function, self._arguments(numbers)), self)

    def pin(self, number: TracedNumber) -> Any:
        if not self.finished:
            add_check(self.graph, number.source, number.value, f"{_model_line()} depends on a size")
        return number.value

    def result(self, value: Any) -> Any:
        """The model's output in terms of nodes, in containers of the same types."""
        if dataclasses.is_dataclass(value):
            return self.graph.call_function(type(value), (), self.result(dict(vars(value))))
        if isinstance(value, dict):
            items = {key: self.result(item) for key, item in value.items()}
            return items if type(value) is dict else self.graph.call_function(dict, (items,))
        if isinstance(value, tuple | list):
            parts = [self.result(item) for item in value]
            if hasattr(value, "_fields"):
                return self.graph.call_function(type(value), tuple(parts))
            return parts if isinstance(value, list) else tuple(parts)
        if not isinstance(value, Tensor | int | float | str | None):
            raise ReparamError(f"Cannot trace the model: it returns a {type(value).__name__}, not tensors.")
        return self._argument(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = leaves((args, kwargs))
        tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        if not any(map(self._depends_on_input, given)):
            return func(*args, **kwargs)
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        if name in ("view_as", "reshape_as") and len(args) == 2:  # needs only the other tensor's size
            size = self.__torch_function__(Tensor.size, types, args[1:])
            return self.__torch_function__(getattr(Tensor, name[:-3]), types, (args[0], size))
        if name in _VALUE_READS:
            raise ReparamError(
                f"Cannot trace the model: {_model_line()} reads a tensor's values in Python (`{name}`), so "
                "its steps may depend on the data. Use tensor operations such as torch.where there, "
                "or fuse the model's parts one by one."
            )
        if func in _FACTORIES and len(args) > 1:
            args = (args,)  # the one spelling of a shape that survives pickling the fused model
        node_args, node_kwargs = self._arguments(args), self._arguments(kwargs)
        # Every in-place call raises its target's version, whatever it is named.
        before = [(tensor, tensor._version, self._argument(tensor)) for tensor in tensors]
        output = func(*plain(args), **plain(kwargs))
        written = next(((t, node) for t, version, node in before if t._version != version), None)

        if name in _RANK_READS and self._rank_varies:
            self.pin(traced_number(args[0].dim(), self.graph.call_method("dim", node_args[:1]), self))
        if name in _SIZE_READS:
            return self._size(name, output, node_args[0], [*plain(args[1:]), *plain(kwargs).values()])
        if output is not None and not any(isinstance(leaf, Tensor) for leaf in leaves(output)):
            return output
        if (name in _CASTS or "dropout" in name) and output is args[0] and written is None:
            if name in _CASTS_TO_ONE_TYPE:  # it does nothing only for as long as the model keeps its type
                add_check(self.graph, self._anchored("dtype"), self._anchor.dtype, f"{_model_line()} calls {name}()")
            return output
        self._rank_varies |= name == "squeeze"

        if is_property:
            node = self.graph.call_function(getattr, (node_args[0], name))
        elif getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            node = self.graph.call_method(name, node_args, node_kwargs)
        else:
            node = self.graph.call_function(func, node_args, node_kwargs)
        path, in_layer = self._callers[-1]
        set_facts(node, Facts(names=(path or name,), in_layer=in_layer, has_effect=output is None))
        if written is not None:
            return self._record_write(node, *written, output)
        return self._record_output(output, node, tensors)

    def _depends_on_input(self, value: Any) -> bool:
        return isinstance(value, TracedNumber) or (isinstance(value, Tensor) and value in self._nodes)

    def _arguments(self, values: Any) -> Any:
        return map_aggregate(values, self._argument)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, TracedNumber):
            return value.source
        if isinstance(value, Tensor):
            return self._nodes.get(value) or self._constant(value)
        if isinstance(value, torch.dtype | torch.device):
            field = "dtype" if isinstance(value, torch.dtype) else "device"
            return self._anchored(field) if value == getattr(self._anchor, field) else value
        if type(value).__module__ == "numpy":
            return value.item() if value.ndim == 0 else self._constant(torch.as_tensor(value))
        return value

    def _anchored(self, field: str) -> Node:
        return self.graph.call_function(getattr, (self._constant(self._anchor), field))

    def _constant(self, tensor: Tensor) -> Node:
        key = (id(tensor), tensor._version)
        if key not in self._constants:
            node = self.graph.create_node("get_attr", f"constant_{len(self._constants)}")
            value = tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
            shape, fixed = tuple(tensor.shape), frozenset(range(-tensor.dim(), 0))
            set_facts(node, Facts(shape=shape, fixed=fixed, dtype=tensor.dtype, device=tensor.device, constant=value))
            self._constants[key] = (tensor, node)
        return self._constants[key][1]

    def _size(self, name: str, value: Any, tensor: Node, asked: list[Any]) -> Any:
        """The answer to a question about sizes, with a traced number for each that may vary."""

        def read(method: str, number: int, *axis: int) -> Any:
            if method == "size" and from_end(axis[0], tensor) in facts(tensor).fixed:
                return number
            return traced_number(number, self.graph.call_method(method, (tensor, *axis)), self)

        if name in ("numel", "nelement"):
            return read("numel", value)
        method = "stride" if name == "stride" else "size"
        if isinstance(value, int):
            return read(method, value, *(asked or [0]))
        return type(value)([read(method, number, axis) for axis, number in enumerate(value)])

    def _record_write(self, node: Node, tensor: Tensor, target: Node, output: Any) -> Any:
        if is_constant(target):  # each call of the fused model must write to a copy of its own
            with self.graph.inserting_before(node):
                copy = self.graph.call_method("clone", (target,))
            node.replace_input_with(target, copy)
            self.track(tensor, target := copy)
        known = facts(node)
        known.writes, known.memory, known.has_effect = target, facts(target).memory or target, True
        if output is tensor:
            self.track(tensor, node)
        elif output is not None:
            raise ReparamError(f"Cannot trace the model: {_model_line()} updates a tensor as a side effect.")
        return output

    def _record_output(self, output: Any, node: Node, inputs: list[Tensor]) -> Any:
        if isinstance(output, tuple | list):
            if op_name(node) in _SPLITS:
                self._check_count(node, len(output))
            items = [
                self._record_output(item, self.graph.call_function(operator.getitem, (node, at)), inputs)
                for at, item in enumerate(output)
            ]
            return type(output)(*items) if hasattr(output, "_make") else type(output)(items)
        if not isinstance(output, Tensor):
            return output
        if any(output is tensor for tensor in inputs):
            output = output.view_as(output)  # an object of its own, so that the input keeps its node
        base = next((self._argument(tensor) for tensor in inputs if _shares_memory(tensor, output)), None)
        if base is not None:
            facts(node).memory = facts(base).memory or base
        # A tensor that is made or cast in the model must follow the fused model's `.to()`.
        if output.dtype == self._anchor.dtype and all(tensor.dtype != output.dtype for tensor in inputs):
            node = self.graph.call_method("to", (node, self._constant(self._anchor)))
        elif not inputs:
            node = self.graph.call_method("to", (node, self._anchored("device")))
        self.track(output, node)
        return output

    def _check_count(self, split: Node, count: int) -> None:
        """Python code sees how many pieces a split gives, and that may vary with the input."""
        source, position = split.args[0], _SPLITS[op_name(split)]
        axis = split.args[position] if len(split.args) > position else split.kwargs.get("dim", 0)
        assert isinstance(source, Node)
        if any(isinstance(sections, tuple | list) for sections in split.args[1:2]):
            return
        if len(split.all_input_nodes) == 1 and isinstance(axis, int) and from_end(axis, source) in facts(source).fixed:
            return
        self.pin(traced_number(count, self.graph.call_method("__len__", (split,)), self))
