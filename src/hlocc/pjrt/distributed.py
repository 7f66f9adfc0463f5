"""The processes that `jax.distributed.initialize` has joined, and the links between their devices.

They find each other's devices through JAX's key-value store. GPUs use it to start RCCL or NCCL, which then carry the
data. CPUs send theirs through the Gloo that JAX's CPU client has connected.
"""

import collections
import functools
import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.distributed import global_state

from hlocc import config
from hlocc.errors import DeviceError, UsageError
from hlocc.intmath import next_power_of_two
from hlocc.runtime import collectives
from hlocc.runtime.collectives.members import Parcels
from hlocc.runtime.collectives.processes import Bundling

_MIN_MESSAGE_BYTES, _MAX_MESSAGE_BYTES = 1 << 10, 1 << 24
_MAX_WAIT_SECONDS = 10**6


class Place(NamedTuple):
    """Where one device of the job is."""

    process: int
    model: str


def _store() -> Any:
    return global_state.client


def _timeout() -> float:
    return min(config.COLLECTIVE_TIMEOUT.get(), _MAX_WAIT_SECONDS)


def _lost(who: str, cause: object) -> DeviceError:
    return DeviceError(
        f"process {global_state.process_id} got no answer from {who}, which has died, hangs or runs another "
        f"program (HLOCC_COLLECTIVE_TIMEOUT sets the limit, now {_timeout():g} s): {cause}"
    )


def _fetch(key: str, who: str) -> bytes:
    try:
        return bytes(_store().blocking_key_value_get_bytes(key, int(1000 * _timeout())))
    except jax.errors.JaxRuntimeError as error:
        raise _lost(who, str(error).partition("\n")[0]) from None


class Job:
    """All the processes, or this one alone. Devices are numbered in the order of their processes."""

    def __init__(self, target: str, models: Sequence[str], uses_nccl: bool) -> None:
        """`models` names this process's own devices."""
        count, self.process = (global_state.num_processes, global_state.process_id)
        self._uses_nccl, self._teams = uses_nccl, dict[tuple[int, ...], list[collectives.LocalMember]]()
        self._gloo = _Gloo()
        listed = [(target, models)]
        if count > 1:
            key = "hlocc/devices/{}".format
            _store().key_value_set_bytes(key(self.process), json.dumps(listed[0]).encode())
            listed = [json.loads(_fetch(key(n), f"process {n}")) for n in range(count)]
        if len(targets := sorted({name for name, _ in listed})) > 1:
            raise UsageError(f"all processes must compile for one target, not for {' and '.join(targets)}")
        self.places = [Place(process, model) for process, (_, own) in enumerate(listed) for model in own]
        self.own = [number for number, place in enumerate(self.places) if place.process == self.process]

    def team(self, numbers: tuple[int, ...]) -> list[collectives.LocalMember]:
        """This process's members among these devices. All their programs share threads and communicators."""
        if numbers not in self._teams:
            processes = [self.places[number].process for number in numbers]
            ranks = [rank for rank, process in enumerate(processes) if process == self.process]
            link: collectives.Link | None = None
            if 0 < len(ranks) < len(numbers):
                link = (
                    StoreLink(numbers) if self._uses_nccl else Bundling(self._gloo, processes, self.process)
                )
            self._teams[numbers] = collectives.local_team(len(numbers), ranks, link)
        return self._teams[numbers]


class StoreLink:
    """Passes the few bytes that start RCCL or NCCL through the key-value store."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._prefix = f"hlocc/team/{','.join(map(str, numbers))}"
        self._messages: collections.Counter[tuple[int, int]] = collections.Counter()

    def exchange(self, rank: int, sends: Parcels, receives: Parcels) -> None:
        for peer, values in sends.items():
            _store().key_value_set_bytes(self._next_key(rank, peer), values.tobytes())
        for peer, values in receives.items():
            values[:] = np.frombuffer(_fetch(self._next_key(peer, rank), f"rank {peer}"), values.dtype)

    def abandon(self) -> None:
        """A wait for the store cannot be cut short, and ends at the time limit."""

    def _next_key(self, sender: int, receiver: int) -> str:
        self._messages[sender, receiver] += 1
        return f"{self._prefix}/{sender}/{receiver}/{self._messages[sender, receiver]}"


class _Gloo:
    """jaxlib has no binding for Gloo's calls, but its CPU client makes them for a collective permute."""

    def __init__(self) -> None:
        self._failure: DeviceError | None = None

    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        if jax.config.jax_cpu_collectives_implementation is None:
            raise UsageError(
                "CPU devices of several processes need jax_cpu_collectives_implementation='gloo'"
            )
        for peer in sorted(sends):  # an order in which no ring of processes waits for each other
            if self._failure:
                raise self._failure
            # A thread of its own can be left behind, and sees none of the caller's settings of JAX.
            done: Future[None] = Future()
            arguments = done, peer, sends[peer], receives[peer]
            threading.Thread(target=_swap, args=arguments, name="hlocc-gloo", daemon=True).start()
            try:
                done.result(_timeout())
            except (TimeoutError, ValueError, jax.errors.JaxRuntimeError) as error:
                self._failure = _lost(f"process {peer}", str(error) or "timed out")
                raise self._failure from None


def _swap(done: Future[None], peer: int, outgoing: np.ndarray, incoming: np.ndarray) -> None:
    """Trades bytes with a process, in messages of a few sizes, since each size is compiled."""
    try:
        sharding, permute = _pair(peer)
        [device], longest = sharding.addressable_devices, max(outgoing.size, incoming.size)
        size = min(max(next_power_of_two(longest), _MIN_MESSAGE_BYTES), _MAX_MESSAGE_BYTES)
        for start in range(0, longest, size):
            sent, received = outgoing[start : start + size], incoming[start : start + size]
            own = jax.device_put(np.pad(sent, (0, size - sent.size)), device)
            both = jax.make_array_from_single_device_arrays((2 * size,), sharding, [own])
            received[:] = np.asarray(permute(both).addressable_data(0))[: received.size]
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)


@functools.cache
def _pair(peer: int) -> tuple[jax.NamedSharding, Any]:
    processes = sorted((global_state.process_id, peer))
    mesh = jax.sharding.Mesh([jax.local_devices(process, "cpu")[0] for process in processes], ("pair",))
    swap = functools.partial(jax.lax.ppermute, axis_name="pair", perm=[(0, 1), (1, 0)])
    halves = jax.P("pair")
    return jax.NamedSharding(mesh, halves), jax.jit(
        jax.shard_map(swap, mesh=mesh, in_specs=halves, out_specs=halves)
    )
