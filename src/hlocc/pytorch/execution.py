"""A compiled graph, as AOTAutograd calls it and stores it."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from torch._inductor.output_code import OutputCode

from hlocc.collector import collector_paused
from hlocc.errors import UnsupportedError
from hlocc.pytorch import tensors
from hlocc.pytorch.decompositions import as_traced
from hlocc.pytorch.graph import (
    Graph,
    Node,
    Operator,
    TensorSpec,
    Value,
    map_leaves,
    size_readers,
    specialized,
    values_in,
)
from hlocc.pytorch.launch import Launcher
from hlocc.pytorch.pieces import Eager, Piece, split
from hlocc.pytorch.settings import Settings

Slots = list[Any]

_log = logging.getLogger("hlocc.pytorch")
_reported: set[str] = set()


def _report(message: str) -> None:
    if message not in _reported:
        _reported.add(message)
        _log.warning("%s", message)


def _filled(tree: Any, slots: Slots) -> Any:
    return map_leaves(lambda leaf: slots[leaf.slot] if isinstance(leaf, Value) else leaf, tree)


def _eager_step(node: Node) -> Callable[[Slots], None]:
    function, args, kwargs = map_leaves(
        lambda leaf: as_traced(leaf.resolve()) if isinstance(leaf, Operator) else leaf,
        (node.target, node.args, node.kwargs),
    )

    return lambda slots: _store(
        node.results, function(*_filled(args, slots), **_filled(kwargs, slots)), slots
    )


def _store(values: Any, result: Any, slots: Slots) -> None:
    if isinstance(values, list | tuple):
        for part, element in zip(values, result):
            _store(part, element, slots)
    elif isinstance(values, dict):
        for key, part in values.items():
            _store(part, result[key], slots)
    elif isinstance(values, Value):
        # Later views were traced with these strides, from which a real kernel may differ.
        is_known = isinstance(values.spec, TensorSpec) and values.spec.is_static and result is not None
        slots[values.slot] = tensors.with_strides(result, values.tensor.strides) if is_known else result


class Specialization:
    """A graph's steps for one set of sizes. Each value is dropped after its last use."""

    def __init__(self, graph: Graph, steps: list[Piece | Eager], settings: Settings) -> None:
        self._outputs, self._blank = graph.outputs, [None] * graph.slots
        self._inputs = [value.slot for value in graph.inputs]
        for value, constant in graph.constants.items():
            self._blank[value.slot] = constant
        needed = {value.slot for value in values_in(graph.outputs)}
        self._steps: list[tuple[Callable[[Slots], None], set[int]]] = []
        for step in reversed(steps):
            expired = {value.slot for value in (*step.reads, *step.writes)} - needed
            needed.update(value.slot for value in step.reads)
            if isinstance(step, Piece):
                self._steps.append((Launcher(step, settings, expired, graph), expired))
            else:
                self._steps.append((_eager_step(step.node), expired))
        self._steps.reverse()

    def __call__(self, arguments: list[Any]) -> Any:
        slots = self._blank.copy()
        for slot in reversed(self._inputs):
            slots[slot] = arguments.pop()
        for run, expired in self._steps:
            run(slots)
            for slot in expired:
                slots[slot] = None
        return [slots[x.slot] if type(x) is Value else x for x in self._outputs]


class CompiledGraph(OutputCode):
    """Compiles a graph when it is first called with each set of sizes.

    AOTAutograd's cache stores only the graph and the settings. The machine code is in hlocc's own cache.
    """

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        # The arguments come as a list, which the call empties so that they can be freed.
        self._boxed_call = True
        self._readers = size_readers(graph)
        self._specializations: dict[tuple[int, ...], Specialization] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (self.graph, self.settings)

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = tuple([read(arguments) for read in self._readers.values()])
        return (self._specializations.get(sizes) or self._specialize(sizes))(arguments)

    def start_compiling(self) -> None:
        """Compiles a static graph on another thread, so that the workers build both passes' kernels at once."""

        def compile_ahead() -> None:
            with contextlib.suppress(Exception):  # the first call tries again, and raises it to the caller
                self._specialize(())

        if not self._readers:
            threading.Thread(target=compile_ahead, name=f"hlocc {self.graph.name}").start()

    def _specialize(self, sizes: tuple[int, ...]) -> Specialization:
        with self._lock, collector_paused():
            if sizes in self._specializations:
                return self._specializations[sizes]
            if len(self._specializations) >= self.settings.max_specializations:
                return self._uncompiled
            graph = specialized(self.graph, dict(zip(self._readers, sizes)))
            steps = split(graph, self.settings)
            for step in steps:
                if isinstance(step, Eager) and step.reason:
                    self._leave_to_eager(step.node.title, step.reason)
            return self._specializations.setdefault(sizes, Specialization(graph, steps, self.settings))

    @functools.cached_property
    def _uncompiled(self) -> Specialization:
        """The graph in eager mode, which serves any sizes."""
        reason = f"a graph was already compiled for {self.settings.max_specializations} (max_specializations)"
        self._leave_to_eager("further sizes", reason)
        return Specialization(self.graph, [Eager(node, "") for node in self.graph.nodes], self.settings)

    def _leave_to_eager(self, what: str, reason: str) -> None:
        if not self.settings.allow_eager:
            raise UnsupportedError(f"hlocc cannot compile {what}, since {reason}")
        _report(f"hlocc leaves {what} to eager mode, since {reason}")

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:
        pass

    def set_triton_bundle(self, _: Any) -> None:
        pass
