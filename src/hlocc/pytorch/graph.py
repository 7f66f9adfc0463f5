"""An FX graph as plain data, which can be pickled for AOTAutograd's cache and specialized without tracing again."""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import sympy
import torch
from torch import fx

from hlocc.ir.graph import Location

Tree = Any  # lists, tuples and dicts around `Value`s and an op's other arguments
Bindings = Mapping[sympy.Basic, int | float]

EXPENDABLE = "hlocc_expendable"  # the key in the `meta` of an FX placeholder

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass(frozen=True)
class TensorSpec:
    """All of a tensor but its data. Until the graph is specialized, a number here may be a SymPy expression."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    is_lazy: bool = False  # torch has yet to conjugate or negate what is in memory

    @property
    def size(self) -> int:
        return prod(self.dims)

    @property
    def is_static(self) -> bool:
        return all(isinstance(number, int) for number in (*self.dims, *self.strides))


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a constant or one result of a node. `spec` is None for anything but a dense tensor or a number."""

    slot: int
    spec: TensorSpec | sympy.Basic | None

    @property
    def tensor(self) -> TensorSpec:
        assert isinstance(self.spec, TensorSpec)
        return self.spec


@dataclass(frozen=True)
class Operator:
    """One of `torch.ops` by its name, such as `aten.add.Tensor`, since the ops themselves cannot be pickled."""

    name: str

    @property
    def packet(self) -> str:
        """The name without the overload."""
        return ".".join(self.name.split(".")[:2])

    def resolve(self) -> Any:
        return operator.attrgetter(self.name)(torch.ops)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    target: Operator | Callable[..., Any]
    args: Tree
    kwargs: Tree
    results: Tree
    location: Location | None

    @functools.cached_property
    def reads(self) -> list[Value]:
        return values_in((self.args, self.kwargs))

    @functools.cached_property
    def writes(self) -> list[Value]:
        return values_in(self.results)

    @property
    def packet(self) -> str:
        return self.target.packet if isinstance(self.target, Operator) else self.title

    @property
    def title(self) -> str:
        return self.target.name if isinstance(self.target, Operator) else self.target.__name__


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: list[Value]
    constants: dict[Value, Any]
    nodes: list[Node]
    outputs: Tree
    slots: int
    # Activations that were saved for this backward graph, whose memory is freed once it lets go of them.
    activations: frozenset[int] = frozenset()
    expendable: frozenset[int] = frozenset()  # those of them whose memory the graph knows by no other name


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, list | tuple):
        mapped = [map_leaves(function, part) for part in tree]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    return function(tree)


def leaves(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(part)
    else:
        yield tree


def values_in(tree: Tree) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


def from_fx(module: fx.GraphModule, name: str) -> Graph:
    """Reads a graph of ATen ops, whose nodes hold their fake results."""
    known: dict[fx.Node, Tree] = {}
    made: list[Value] = []
    inputs, constants, nodes, outputs, activations = [], {}, [], (), set()

    def new_value(example: object) -> Value:
        made.append(Value(len(made), _spec_of(example)))
        return made[-1]

    def argument(leaf: object) -> Tree:
        return known[leaf] if isinstance(leaf, fx.Node) else _by_name(leaf)

    for node in module.graph.nodes:
        if node.op == "placeholder":
            known[node] = new_value(node.meta.get("val"))
            inputs.append(known[node])
            if name == "backward" and not node.name.startswith(("primals", "tangents")):
                activations.add(known[node].slot)
        elif node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            known[node] = new_value(constant)
            constants[known[node]] = constant
        elif node.op == "output":
            outputs = map_leaves(argument, node.args[0])
        elif node.target is operator.getitem and isinstance(known[node.args[0]], list | tuple | dict):
            known[node] = known[node.args[0]][node.args[1]]
        else:
            known[node] = map_leaves(new_value, node.meta.get("val"))
            args, kwargs = map_leaves(argument, (node.args, node.kwargs))
            nodes.append(Node(node.name, _by_name(node.target), args, kwargs, known[node], _location(node)))
    expendable = frozenset(
        known[x].slot for x in module.graph.find_nodes(op="placeholder") if x.meta.get(EXPENDABLE)
    )
    return Graph(name, inputs, constants, nodes, outputs, len(made), frozenset(activations), expendable)


def _by_name(thing: Any) -> Any:
    if isinstance(thing, torch._ops.HigherOrderOperator):
        return Operator(f"higher_order.{thing.name()}")
    return Operator(str(thing)) if isinstance(thing, torch._ops.OpOverload) else thing


def _location(node: fx.Node) -> Location | None:
    """The innermost line that is not in torch's own layers, which says more to the user."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return Location(frames[-1][0], int(frames[-1][1])) if frames else None


def _spec_of(example: object) -> TensorSpec | sympy.Basic | None:
    if isinstance(example, _SYMBOLIC):
        return example.node.expr
    if isinstance(example, int | float):
        return sympy.sympify(example)
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return None
    dims, strides = (tuple(map(_size_of, numbers)) for numbers in (example.shape, example.stride()))
    is_lazy = example.is_conj() or example.is_neg()
    return TensorSpec(
        dims, strides, _size_of(example.storage_offset()), example.dtype, example.device, is_lazy
    )


def _size_of(size: int | torch.SymInt) -> Any:
    return size if isinstance(size, int) else _as_number(size.node.expr)


def _as_number(expression: sympy.Basic) -> Any:
    """A Python number, or the expression itself if it still has symbols."""
    if expression.free_symbols:
        return expression
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    return int(expression) if expression.is_Integer else float(expression)


def size_readers(graph: Graph) -> dict[sympy.Basic, Callable[[list[Any]], int]]:
    """For each dynamic size that the graph depends on, how to read it from the arguments of a call."""
    needed: set[sympy.Basic] = set()
    for value in (*graph.inputs, *(x for node in graph.nodes for x in node.writes)):
        if isinstance(value.spec, TensorSpec):
            needed.update(n for n in (*value.spec.dims, *value.spec.strides) if not isinstance(n, int))
    needed.update(x.spec for node in graph.nodes for x in node.reads if isinstance(x.spec, sympy.Basic))
    symbols = set().union(*(expression.free_symbols for expression in needed))

    readers: dict[Any, Callable[[list[Any]], int]] = {}
    for position, value in enumerate(graph.inputs):
        if isinstance(value.spec, sympy.Basic):
            readers[value.spec] = operator.itemgetter(position)
        elif value.spec:
            for method, numbers in (("size", value.spec.dims), ("stride", value.spec.strides)):
                for axis, number in enumerate(numbers):
                    readers.setdefault(number, functools.partial(_read_size, position, method, axis))
    return {
        expression: reader
        for expression, reader in readers.items()
        if isinstance(expression, sympy.Basic) and expression.free_symbols & symbols
    }


def _read_size(position: int, method: str, axis: int, arguments: list[Any]) -> int:
    return int(getattr(arguments[position], method)(axis))


def specialized(graph: Graph, bindings: Bindings) -> Graph:
    """The graph with numbers in place of its sizes. Sizes that depend on data stay symbolic."""
    replacements = {expression: sympy.sympify(number) for expression, number in bindings.items()}

    @functools.cache
    def evaluated(number: Any) -> Any:
        return number if isinstance(number, int) else _as_number(number.xreplace(replacements))

    def offset_of(spec: TensorSpec) -> int:
        """An input's own offset is read at each call, so only the distance from it matters."""
        offset = evaluated(spec.offset)
        return offset if isinstance(offset, int) else int(offset.subs(dict.fromkeys(offset.free_symbols, 0)))

    @functools.cache
    def fixed(value: Value) -> Any:
        spec = value.spec
        if isinstance(spec, TensorSpec):
            dims, strides = (tuple(map(evaluated, numbers)) for numbers in (spec.dims, spec.strides))
            return Value(value.slot, replace(spec, dims=dims, strides=strides, offset=offset_of(spec)))
        number = None if spec is None else evaluated(spec)
        return number if isinstance(number, int | float) else value

    def fix(tree: Tree) -> Tree:
        return map_leaves(lambda leaf: fixed(leaf) if isinstance(leaf, Value) else leaf, tree)

    nodes = [
        replace(node, args=fix(node.args), kwargs=fix(node.kwargs), results=fix(node.results))
        for node in graph.nodes
    ]
    return replace(
        graph,
        inputs=[new if isinstance(new := fixed(value), Value) else value for value in graph.inputs],
        constants={fixed(value): constant for value, constant in graph.constants.items()},
        nodes=[node for node in nodes if not isinstance(node.results, int | float)],
        outputs=fix(graph.outputs),
    )
