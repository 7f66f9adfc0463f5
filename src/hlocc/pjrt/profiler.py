"""The devices' part of a `jax.profiler` trace: a row of kernels, and a row of the user's names for them."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlocc.ir import Location
from hlocc.pjrt import bridge, protocol, xspace
from hlocc.pjrt.client import Client
from hlocc.pjrt.executables import Executable, Executables
from hlocc.program import thunks as t
from hlocc.runtime.loaded import LoadedProgram
from hlocc.runtime.timeline import Span, Timeline

MAX_STAMPS = 1_000_000  # for each device. XProf's viewer shows no more events
_MAX_LISTED_OPS = 16


class _Step(NamedTuple):
    label: xspace.Label
    scopes: tuple[str, ...]  # from the program's name to the op's


class Profiler:
    """JAX has one session at a time, and calls these methods in their order here."""

    def __init__(self, client: Client, executables: Executables) -> None:
        self._client, self._executables = client, executables
        self._owners: dict[LoadedProgram, Executable] = {}
        self._spans: dict[int, list[Span]] = {}  # by device
        self._result = bridge.Storage()

    def profiler_create(self, args: protocol.Profiler_Create) -> None:
        """Makes the plans now, or the tracer of Python, which starts first, would record that work."""
        self._executables.observe(self._watch)
        args.profiler = id(self)

    def _watch(self, executable: Executable) -> None:
        self._owners.update(dict.fromkeys(executable.loaded, executable))
        executable.use_plans([Timeline.of(loaded.device).watch(loaded) for loaded in executable.loaded])

    def profiler_start(self, args: protocol.Profiler_Start) -> None:
        for device in self._client.devices:
            Timeline.of(device).start(MAX_STAMPS)

    def profiler_stop(self, args: protocol.Profiler_Stop) -> None:
        self._executables.observe(None)
        for executable in set(self._owners.values()):
            executable.use_plans([loaded.plan for loaded in executable.loaded])
        timelines = {number: Timeline.of(device) for number, device in self._client.by_number.items()}
        self._spans = {number: timeline.stop() for number, timeline in timelines.items()}
        if any(timeline.is_truncated for timeline in timelines.values()):
            warnings.warn(f"the trace holds only a device's first {MAX_STAMPS:,} steps", stacklevel=1)

    def profiler_collectdata(self, args: protocol.Profiler_CollectData) -> None:
        ran = {self._owners[span.loaded] for spans in self._spans.values() for span in spans}
        steps = {key: step for executable in ran for key, step in _steps_of(executable)}
        # XProf offers its tools for kernels on a plane of the first kind.
        kind = "GPU" if self._client.target.is_gpu else "CUSTOM"
        planes = [
            xspace.Plane(number, f"/device:{kind}:{number}", _lines(spans, steps))
            for number, spans in self._spans.items()
            if spans
        ]
        args.buffer, args.size = self._result.text(xspace.serialized(planes))

    def profiler_destroy(self, args: protocol.Profiler_Destroy) -> None:
        self._owners, self._spans, self._result = {}, {}, bridge.Storage()


def _steps_of(executable: Executable) -> Iterator[tuple[int, _Step]]:
    """The description of each step, by the `id` of its thunk."""
    program, located = executable.program, executable.located_thunks
    # The runtime may copy a thunk, but keeps its origins.
    places = {
        id(own.origins): [
            x.instruction.location for x in twin.origins if x.instruction and x.instruction.location
        ]
        for own, twin in zip(t.walk(program.thunks), t.walk(located), strict=True)
        if isinstance(own, t.KernelThunk | t.LibraryThunk)
        and isinstance(twin, t.KernelThunk | t.LibraryThunk)
    }
    for loaded in executable.loaded:
        for thunk in t.walk(loaded.thunks):
            yield id(thunk), _described(program, thunk, places.get(id(getattr(thunk, "origins", None)), []))


def _described(program: t.Program, thunk: t.Thunk, places: Sequence[Location]) -> _Step:
    """A fused kernel goes by the name of the last op that it computes."""
    name, named = program.title(thunk), [place for place in reversed(places) if place.op_name]
    stats = {"hlo_module": program.name}  # with an `hlo_op`, XProf's tables would look for XLA's own module
    if not named:
        return _Step(xspace.Label(name, tuple(stats.items())), (program.name,))
    op_name, all_names = named[0].op_name, list(dict.fromkeys(place.op_name for place in named))
    stats |= {
        "tf_op": f"{op_name}:",
        "source": str(named[0]),
        "fused_ops": ", ".join(all_names[:_MAX_LISTED_OPS]),
    }
    _, *scopes = op_name.split("/")
    return _Step(xspace.Label(name, tuple(stats.items())), (program.name, *scopes))


def _lines(spans: Sequence[Span], steps: dict[int, _Step]) -> dict[str, list[xspace.Event]]:
    lines = {}
    for thread, group in itertools.groupby(sorted(spans, key=lambda x: x.thread), lambda x: x.thread):
        own = [(span, steps[id(span.thunk)]) for span in group]
        suffix = f", thread {thread}" if thread else ""
        lines[f"Ops{suffix}"] = list(_scope_events(own, 0))
        lines[f"Kernels{suffix}"] = [xspace.Event(step.label, span.start, span.end) for span, step in own]
    return lines


def _scope_events(steps: Sequence[tuple[Span, _Step]], depth: int) -> Iterator[xspace.Event]:
    """An event for each stretch of one run's steps that share a scope, and inside it those of the inner scopes."""
    for (_, scope), group in itertools.groupby(steps, lambda x: (x[0].run, x[1].scopes[depth : depth + 1])):
        if scope:
            inside = list(group)
            (first, _), (last, _) = inside[0], inside[-1]
            yield xspace.Event(xspace.Label(*scope), first.start, last.end)
            yield from _scope_events(inside, depth + 1)
