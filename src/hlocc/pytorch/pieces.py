"""Splits a specialized graph into pieces that hlocc compiles, and the nodes between them that run in eager mode."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hlocc.errors import UnsupportedError
from hlocc.ir import Computation, Instruction, Module, Shape, array, build, dtypes
from hlocc.ir.array import Array
from hlocc.pytorch import tensors
from hlocc.pytorch.graph import Graph, Node, Operator, TensorSpec, Value, leaves, map_leaves, values_in
from hlocc.pytorch.lowerings import LOWERINGS, VIEWS, Call, Check, Effects, cast
from hlocc.pytorch.settings import Settings
from hlocc.pytorch.transposes import sink_transposes

SEED_SHAPE = Shape(dtypes.U32, (2,))

_MAX_INLINED_CONSTANT = 1 << 10  # elements; a larger constant stays a tensor, and is passed in
_MUTATION = "aten.copy_"


class Argument(NamedTuple):
    """A tensor that a module takes. One that is neither dense nor a window is first copied to `strides`."""

    value: Value
    strides: tuple[int, ...]
    window: tensors.Window | None


class View(NamedTuple):
    value: Value
    base: Value


@dataclass
class Piece:
    """A module, whose parameters are `arguments` and perhaps a seed.

    Its results are `results`, each dense, then the new values of the `mutated` arguments, then a vector that
    says whether each check passed, and last whether all did.
    """

    module: Module
    device: torch.device
    arguments: list[Argument]
    has_seed: bool
    results: list[Value]
    mutated: list[int]
    checks: list[Check]
    views: list[View]  # what the rest of the graph needs that is a view of an argument or a result

    @property
    def reads(self) -> list[Value]:
        bases = [view.base for view in self.views if view.base not in self.results]
        return [*(argument.value for argument in self.arguments), *bases]

    @property
    def writes(self) -> list[Value]:
        return [*self.results, *(view.value for view in self.views)]


class Eager(NamedTuple):
    """A node that torch runs. `reason` is empty for bookkeeping that no compiler would take."""

    node: Node
    reason: str

    @property
    def reads(self) -> list[Value]:
        return self.node.reads

    @property
    def writes(self) -> list[Value]:
        return self.node.writes


class Builder:
    """Lowers nodes, in order, into one module."""

    def __init__(self, graph: Graph, settings: Settings, seed: Array | None = None) -> None:
        self._graph, self._settings = graph, settings
        self.effects = Effects(seed or Array(build.parameter(0, SEED_SHAPE)))
        self.arrays: dict[Value, Array] = {}
        self.nodes: list[Node] = []
        self.written: dict[Value, None] = {}
        self.mutated: dict[Value, None] = {}
        self._parameters: dict[Instruction, Argument] = {}
        self._bases: dict[Value, Value] = {}

    def read(self, value: Value) -> Array:
        if value not in self.arrays:
            spec, constant = value.tensor, self._graph.constants.get(value)
            if constant is not None and spec.size <= _MAX_INLINED_CONSTANT:
                self.arrays[value] = Array(build.constant(tensors.to_numpy(constant)))
            elif spec.size:
                self.arrays[value] = self._parameter(value)
            else:
                self.arrays[value] = array.full(spec.dims, 0, tensors.element_type(spec.dtype))
        return self.arrays[value]

    def _parameter(self, value: Value) -> Array:
        spec = value.tensor
        window = None if tensors.is_dense(spec) or spec.is_lazy else tensors.window_of(spec)
        dims = window.block if window else tuple(spec.dims[axis] for axis in tensors.memory_order(spec))
        parameter = build.parameter(0, Shape(tensors.element_type(spec.dtype), dims))
        self._parameters[parameter] = Argument(
            value, spec.strides if window else tensors.dense_strides(spec), window
        )
        return (
            window.read(Array(parameter), spec.dims)
            if window
            else tensors.from_stored(Array(parameter), spec)
        )

    def lower(self, node: Node) -> None:
        """Adds a node, or raises `UnsupportedError` and leaves the module as it was."""
        checks = len(self.effects.checks)
        try:
            results = self._mutate(node) if node.packet == _MUTATION else self._results(node)
        except UnsupportedError:
            del self.effects.checks[checks:]
            raise
        self.nodes.append(node)
        self.arrays.update(results)
        self.written.update(dict.fromkeys(node.writes))
        if node.packet == _MUTATION or (node.packet in VIEWS and _has_type_of_argument(node)):
            self._bases.update(dict.fromkeys(node.writes, self._base(node.args[0])))
        _label(
            node, [x.inst for x in (*results.values(), *(holds for holds, _ in self.effects.checks[checks:]))]
        )

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def _results(self, node: Node) -> dict[Value, Array]:
        written = [x if isinstance(x, Value) and x.spec else None for x in leaves(node.results)]
        shapes = {x: tensors.shape_of(x.tensor) for x in written if x}
        if shapes and not any(shape.size for shape in shapes.values()):
            return {x: array.full(shape.dims, 0, shape.dtype) for x, shape in shapes.items()}
        args, kwargs = map_leaves(
            lambda x: self.read(x) if isinstance(x, Value) else x, (node.args, node.kwargs)
        )
        call = Call(
            node,
            [x.tensor if x else None for x in written],
            self._settings,
            self.effects,
            lambda: self._storage(node),
        )
        given = LOWERINGS[node.packet](call, *args, **kwargs)
        results = {x: cast(y, shapes[x].dtype) for x, y in zip(written, leaves(given)) if x}
        found = [result.inst.shape for result in results.values()]
        assert found == list(shapes.values()), (
            f"{node.title} was lowered to {found}, not {list(shapes.values())}"
        )
        return results

    def _storage(self, node: Node) -> tuple[Array, int]:
        base = self._base(node.args[0])
        if not tensors.is_dense(base.tensor):
            raise UnsupportedError("the memory that it views has gaps or repeats")
        return tensors.as_stored(self.read(base), base.tensor).flatten(), base.tensor.offset

    def _mutate(self, node: Node) -> dict[Value, Array]:
        """AOTAutograd ends a graph by copying each changed input's new value into it. That becomes a donation."""
        target, source = node.args[:2]
        spec = target.tensor
        if target not in self._graph.inputs or not tensors.is_dense(spec) or spec.is_lazy:
            raise UnsupportedError("")
        self.read(target)
        value = cast(self.read(source), tensors.element_type(spec.dtype)).broadcast(spec.dims)
        if spec.size:
            self.mutated[target] = None
        return dict.fromkeys([target, *node.writes], value)

    def finish(self, device: torch.device, wanted: set[Value]) -> Piece:
        """The piece that gives those of `wanted` that these nodes write."""
        outputs = [value for value in self.written if value in wanted]
        results = list(dict.fromkeys(base for base in map(self._base, outputs) if base in self.written))
        roots = [tensors.as_stored(self.arrays[value], value.tensor) for value in (*results, *self.mutated)]
        if conditions := [holds for holds, _ in self.effects.checks]:
            roots.append(array.stack([*conditions, self.effects.all_passed()]))
        entry = Computation.of("main", [], array.pack(roots).inst)

        used = set(entry.instructions)
        arguments = {p: x for p, x in self._parameters.items() if p in used or x.value in self.mutated}
        has_seed = self.effects.seed.inst in used
        parameters = [*arguments, *([self.effects.seed.inst] if has_seed else [])]
        for number, parameter in enumerate(parameters):
            parameter.op = build.parameter(number, parameter.shape).op
        numbers = {argument.value: number for number, argument in enumerate(arguments.values())}
        mutated = [numbers[value] for value in self.mutated]
        donations = {number: len(results) + place for place, number in enumerate(mutated)}
        module = Module(
            self._graph.name, sink_transposes(Computation.of("main", parameters, entry.root)), donations
        )
        views = [View(value, self._bases[value]) for value in outputs if value in self._bases]
        checks = [check for _, check in self.effects.checks]
        return Piece(module, device, list(arguments.values()), has_seed, results, mutated, checks, views)


def _has_type_of_argument(node: Node) -> bool:
    source = node.args[0].tensor
    return not source.is_lazy and all(value.tensor.dtype == source.dtype for value in node.writes)


def _label(node: Node, pending: list[Instruction]) -> None:
    """Gives a node's name and source line to its new instructions, for errors and profiles."""
    while pending:
        inst = pending.pop()
        if not inst.name:
            inst.name, inst.location = node.name, node.location
            pending += inst.operands


def _is_host_scalar(spec: TensorSpec) -> bool:
    return spec.device.type == "cpu" and not spec.dims


def require_lowering(node: Node) -> None:
    """Raises `UnsupportedError` for a node that no lowering takes, with no message for mere bookkeeping."""
    if not isinstance(node.target, Operator):
        raise UnsupportedError("")
    if node.packet not in LOWERINGS and node.packet != _MUTATION:
        is_scalar = node.packet.startswith("aten.sym_") or node.packet == "aten._local_scalar_dense"
        raise UnsupportedError("" if is_scalar else "hlocc has no lowering for it")
    values = [*node.reads, *(value for value in node.writes if value.spec is not None)]
    if any(value.spec is None for value in values):
        raise UnsupportedError("it takes something other than dense tensors and numbers")
    specs = [value.spec for value in values if isinstance(value.spec, TensorSpec) and value.spec.is_static]
    if len(specs) < len(values):
        raise UnsupportedError("a size or a number in it depends on data")


def _device_of(node: Node, has_gpu: bool) -> torch.device:
    """Where a node's kernels run. Beside a GPU, numbers in CPU tensors are left to torch."""
    specs = [value.tensor for value in (*node.reads, *node.writes) if value.spec]
    devices = {spec.device for spec in specs if not (has_gpu and _is_host_scalar(spec))}
    devices.update(value.tensor.device for value in node.writes if value.spec and devices)
    if len(devices) != 1:
        raise UnsupportedError("")
    [device] = devices
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError("" if device.type == "meta" else f"hlocc has no target for {device.type}")
    return device


def _is_pure(node: Node) -> bool:
    """Whether only its arguments decide when a node may run."""
    if not isinstance(node.target, Operator):
        return False
    op = node.target.resolve()
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    return op.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in op.tags


def _is_viewed(value: Value, steps: list[Piece | Eager]) -> bool:
    """Whether one of the steps made a view of `value`, through which a later module could read it."""
    return any(
        any(view.base is value for view in step.views)
        if isinstance(step, Piece)
        else value in step.reads
        and isinstance(step.node.target, Operator)
        and _returns_alias(step.node.target)
        for step in steps
    )


def _returns_alias(target: Operator) -> bool:
    op = target.resolve()
    return not isinstance(op, torch._ops.OpOverload) or op.is_view


def split(graph: Graph, settings: Settings) -> list[Piece | Eager]:
    """The steps that compute a graph, in order."""
    everything = (value.spec for node in graph.nodes for value in node.writes)
    has_gpu = any(isinstance(spec, TensorSpec) and spec.device.type == "cuda" for spec in everything)
    last_read = {value: number for number, node in enumerate(graph.nodes) for value in node.reads}
    last_read.update(dict.fromkeys(values_in(graph.outputs), len(graph.nodes)))
    steps: list[Piece | Eager] = []
    builder, device = Builder(graph, settings), torch.device("cpu")

    def close(number: int) -> Builder:
        if builder.nodes:
            wanted = {value for value in builder.written if last_read.get(value, -1) >= number}
            steps.append(builder.finish(device, wanted))
        return Builder(graph, settings)

    for number, node in enumerate(graph.nodes):
        try:
            require_lowering(node)
            if (place := _device_of(node, has_gpu)) != device:
                builder, device = close(number), place
            if node.packet == _MUTATION and _is_viewed(node.args[0], steps):
                raise UnsupportedError("")  # a module may overwrite only memory that it knows by one name
            builder.lower(node)
        except UnsupportedError as reason:
            # One that needs nothing from the open piece runs before it, and so does not cut it in two.
            if builder.mutated or any(x in builder.written for x in node.reads) or not _is_pure(node):
                builder = close(number)
            steps.append(Eager(node, str(reason)))
    close(len(graph.nodes))
    return steps
