"""Runs a program's collective steps for one member."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlocc.errors import UsageError
from hlocc.ir import dtypes
from hlocc.program import thunks as t
from hlocc.runtime.collectives.members import LocalMember, Member, local_team
from hlocc.runtime.collectives.mpi import warn_of_other_launchers, world
from hlocc.runtime.collectives.nccl import Nccl
from hlocc.runtime.collectives.transports import Groups, Span, ThroughHost, Transport, blocks, group_of
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import Event, GpuDevice
from hlocc.runtime.libraries import Run

NAME = "collective"
_IDS = ("replica-id", "partition-id")


@functools.cache
def _alone() -> Member:
    return local_team(1)[0]


class Collectives:
    def __init__(self, program: t.Program, device: Device, member: Member | None) -> None:
        self._device, self._name = device, program.name
        if not (member or world()):
            warn_of_other_launchers()
        self._member = member = member or world() or _alone()
        declared, self._partitions = program.replicas * program.partitions, program.partitions
        # A program that does not say how many replicas it has takes as many as there are.
        if member.size != declared and (program.replicas > 1 or member.size % program.partitions):
            raise self._needs(declared)
        self._replicas = member.size // program.partitions
        self._ends: dict[int, Event | None] = {}
        self._transport: Transport = ThroughHost(member, device)
        # The emulated RCCL reaches only the threads of this process.
        is_one_process = isinstance(member, LocalMember) and not member.spans_processes
        if isinstance(device, GpuDevice) and (is_one_process or not device.driver.is_emulated):
            self._transport = device.shared((NAME, member), lambda: Nccl(self._member, device))

    def _needs(self, count: int) -> UsageError:
        return UsageError(
            f"{self._name} is a program for {count} devices, but runs on {self._member.size}; "
            f"start it with `mpirun -n {count}`"
        )

    def overlapped(self, thunks: Sequence[t.Thunk]) -> tuple[t.Thunk, ...]:
        """Adds a wait for each collective, before the first later step that needs its memory."""
        ordered: list[t.Thunk] = []
        running: list[t.LibraryThunk] = []
        for thunk in (*thunks, None):
            for earlier in [step for step in running if _must_wait(step, thunk)]:
                running.remove(earlier)
                wait = {"op": "wait", "number": earlier.config["number"]}
                ordered.append(t.LibraryThunk(NAME, wait, (), 0, earlier.origins, ()))
            if isinstance(thunk, t.LibraryThunk) and thunk.name == NAME and thunk.config["op"] not in _IDS:
                thunk = dataclasses.replace(thunk, config=thunk.config | {"number": len(self._ends)})
                self._ends[len(self._ends)] = None
                running.append(thunk)
            if thunk:
                ordered.append(t.with_nested(thunk, self.overlapped))
        return tuple(ordered)

    def prepare(self, config: dict[str, Any], device: Device) -> Run:
        op, transport = config["op"], self._transport
        if op in _IDS:
            value = np.array(divmod(self._member.rank, self._partitions)[_IDS.index(op)], np.uint32)
            return lambda pointers, _: device.write(pointers[0], value.ctypes.data, value.nbytes)
        if op == "wait":
            return lambda _, stream: self._wait(config["number"], stream)
        start = self._operation(config)

        def run(pointers: Sequence[int], stream: int) -> None:
            if config["result_bytes"]:
                start(pointers[0], pointers[-1])
                self._ends[config["number"]] = transport.last if isinstance(transport, Nccl) else None

        return run

    def _wait(self, number: int, stream: int) -> None:
        if end := self._ends[number]:
            end.delay(stream)

    def _operation(self, config: dict[str, Any]) -> Any:
        """A function of the operand's and the result's addresses."""
        op, size, transport, rank = config["op"], config["operand_bytes"], self._transport, self._member.rank
        groups = self._groups(config) if config["groups"] or op != "collective-permute" else ()
        if op in ("collective-permute", "collective-broadcast"):
            pairs = groups if op == "collective-permute" else [(g[0], peer) for g in groups for peer in g]
            sources, targets = [a for a, b in pairs if b == rank], [b for a, b in pairs if a == rank]
            return lambda operand, result: self._send(Span(operand, size), targets, result, sources)
        group = group_of(groups, rank)
        if not group:
            raise UsageError(
                f"{self._name} has an {op} whose groups leave out rank {rank} of {self._member.size}"
            )
        if op == "all-reduce":
            dtype, combiner = dtypes.by_name(config["dtype"]), config["combiner"]
            return lambda _, values: transport.all_reduce(groups, Span(values, size), dtype, combiner)
        if op == "reduce-scatter":
            dtype, combiner, part = (
                dtypes.by_name(config["dtype"]),
                config["combiner"],
                config["result_bytes"],
            )
            if part * len(group) != size:
                raise self._needs(size // part)
            return lambda whole, result: transport.reduce_scatter(
                groups, whole, Span(result, part), dtype, combiner
            )
        if op == "all-gather":
            if size * len(group) != config["result_bytes"]:
                raise self._needs(config["result_bytes"] // size)
            return lambda operand, result: transport.all_gather(groups, Span(operand, size), result)
        if config["rows"] % len(group) or config["members"] not in (None, len(group)):
            raise self._needs(config["members"] or config["rows"])
        part = size // len(group)
        return lambda operand, result: transport.exchange(
            blocks(group, operand, part), blocks(group, result, part)
        )

    def _send(self, operand: Span, targets: list[int], result: int, sources: list[int]) -> None:
        if not sources:
            zeros = np.zeros(operand.size, np.uint8)
            self._device.write(result, zeros.ctypes.data, zeros.size)
        self._transport.exchange(
            dict.fromkeys(targets, operand), dict.fromkeys(sources, Span(result, operand.size))
        )

    def _groups(self, config: dict[str, Any]) -> Groups:
        """The op's groups, or its pairs, as ranks."""
        replicas, partitions, ids = self._replicas, self._partitions, config["ids"]
        count = {"partitions": partitions, "devices": replicas * partitions}.get(ids, replicas)
        groups = config["groups"] or [range(count)]
        if (highest := max(map(max, groups))) >= count:
            raise self._needs(self._member.size // count * (highest + 1))
        if ids == "devices":
            return tuple(map(tuple, groups))
        if ids == "partitions":
            return tuple(
                tuple(r * partitions + p for p in group) for group in groups for r in range(replicas)
            )
        if ids == "replicas":
            return tuple(
                tuple(r * partitions + p for r in group) for group in groups for p in range(partitions)
            )
        return tuple(tuple(r * partitions + p for p in range(partitions) for r in group) for group in groups)


def _must_wait(collective: t.LibraryThunk, later: t.Thunk | None) -> bool:
    if later is None or isinstance(later, t.WhileThunk | t.ConditionalThunk):
        return True
    return any(
        a.allocation == b.allocation and a.offset < b.offset + b.size and b.offset < a.offset + a.size
        for a in collective.arguments
        for b in t.slices_of(later)
    )
