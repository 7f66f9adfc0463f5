"""Runs one compiled piece on torch's memory, and on torch's current stream."""

import functools
import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda, _reinterpret_tensor

from hlocc import config, driver
from hlocc.program.thunks import FIRST_PARAMETER, SCRATCH
from hlocc.pytorch import tensors
from hlocc.pytorch.arguments import Placer, take_over
from hlocc.pytorch.graph import Graph
from hlocc.pytorch.pieces import Piece
from hlocc.pytorch.settings import Settings
from hlocc.runtime import devices, discovery
from hlocc.runtime.device import Device
from hlocc.runtime.host import HostDevice
from hlocc.runtime.loaded import LoadedProgram
from hlocc.runtime.stages import StagedProgram
from hlocc.targets import Target, parse_target

_ANY_FAILURE = "an index is out of range, or another check failed; the same call on the CPU says which"


def _is_emulated(device: torch.device) -> bool:
    return device.type == "cpu" and devices.requested_device() == devices.EMULATOR


def target_for(device: torch.device) -> Target:
    """HLOCC_TARGET if it names this kind of device, else the device's own chip."""
    if _is_emulated(device):
        return parse_target(devices.default_target())
    if (name := config.TARGET.get()) and parse_target(name).is_gpu == (device.type != "cpu"):
        return devices.local_target(name)
    if device.type == "cpu":
        return parse_target("cpu")
    gpus = discovery.find_gpus("amd" if torch.version.hip else "nvidia")
    return devices.local_target(next(gpu.chip for gpu in gpus if gpu.ordinal == device.index))


@functools.cache
def _host(threads: int) -> Device:
    return HostDevice(0, threads)


def _result_layouts(piece: Piece) -> dict[int, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
    """The sizes, strides and type of each of the module's results that needs new memory, by its number."""
    specs = (value.tensor for value in piece.results)
    layouts = {number: (x.dims, tensors.dense_strides(x), x.dtype) for number, x in enumerate(specs)}
    if piece.checks:
        layouts[len(piece.results) + len(piece.mutated)] = (len(piece.checks) + 1,), (1,), torch.bool
    return layouts


class Launcher:
    """Calls a piece with the values in a list of slots, and leaves its results there.

    `expired` are the slots that nothing in `graph` reads afterwards.
    """

    def __init__(self, piece: Piece, settings: Settings, expired: Collection[int], graph: Graph) -> None:
        self._piece, self._is_gpu = piece, piece.device.type != "cpu"
        self._empty = _empty_strided_cuda if self._is_gpu else _empty_strided_cpu
        self._slots = [argument.value.slot for argument in piece.arguments]
        self._placer = Placer(piece.arguments, piece.device)
        self._layouts = _result_layouts(piece)
        self._gapped = [value for value in piece.results if not tensors.is_dense(value.tensor)]
        self._views = [
            (view.slot, base.slot, base.tensor.strides, view.tensor.dims, view.tensor.strides, distance)
            for view, base in piece.views
            for distance in [view.tensor.offset - base.tensor.offset]
        ]
        bases = {base.slot for _, base in piece.views}
        self._expired_early = {slot for slot in self._slots if slot in expired and slot not in bases}
        self._releasable = [
            number
            for number, slot in enumerate(self._slots)
            if slot in graph.activations and slot in self._expired_early and number not in piece.mutated
        ]
        self._target, self._program = target_for(piece.device), None
        if piece.module.entry.results:
            expendable = frozenset(
                n
                for n in self._releasable
                if self._slots[n] in graph.expendable and not piece.arguments[n].window
            )
            module = replace(piece.module, expendable=expendable)
            self._program = driver.compile_module(module, self._target, settings.options(self._target))

    @functools.cached_property
    def _staged(self) -> StagedProgram:
        assert self._program
        device = self._piece.device
        if not self._is_gpu:
            devices.check_loadable(self._program)
            return StagedProgram(self._program, _host(torch.get_num_threads()), self._releasable)
        staged = StagedProgram(
            self._program, devices.device_for(self._target, f"gpu:{device.index}"), self._releasable
        )
        weakref.finalize(self, _wait_before_unloading, device, staged).atexit = False
        return staged

    @functools.cached_property
    def _emulated(self) -> LoadedProgram:
        assert self._program
        return LoadedProgram(self._program, devices.device_for(self._target, devices.EMULATOR))

    def __call__(self, slots: list[Any]) -> None:
        piece = self._piece
        if self._is_gpu and torch._C._cuda_getDevice() != piece.device.index:
            with torch.cuda.device(piece.device):
                return self(slots)
        if self._program:
            results = self._run(slots)
            for value, result in zip(piece.results, results):
                slots[value.slot] = result
            if piece.checks:
                self._check(results[-1])
        for value in self._gapped:
            slots[value.slot] = tensors.restrided(slots[value.slot], value.tensor.strides)
        for slot, base, expected, dims, strides, distance in self._views:
            tensor = (
                slots[base]
                if slots[base].stride() == expected
                else tensors.with_strides(slots[base], expected)
            )
            slots[slot] = _reinterpret_tensor(tensor, dims, strides, distance)

    def _run(self, slots: list[Any]) -> list[Any]:
        piece = self._piece
        arguments = [slots[slot] for slot in self._slots]
        originals = [arguments[number] for number in piece.mutated]
        for slot in self._expired_early:
            slots[slot] = None
        addresses = self._placer.addresses(arguments)
        if piece.has_seed:
            arguments.append(torch.empty((), dtype=torch.int64, device=piece.device).random_())
            addresses.append(arguments[-1].data_ptr())
        run = self._run_emulated if self._target.is_gpu and not self._is_gpu else self._run_in_stages
        results = run(arguments, addresses)
        for number, original in zip(piece.mutated, originals):
            if arguments[number] is not original:
                original.detach().copy_(arguments[number])
        return results

    def _run_in_stages(self, arguments: list[Any], addresses: list[int]) -> list[Any]:
        piece, staged, empty = self._piece, self._staged, self._empty
        results: list[Any] = [None] * len(staged.program.results)
        bases, first_result = staged.new_bases(addresses), FIRST_PARAMETER + len(addresses)
        for place, number in enumerate(piece.mutated, first_result + len(piece.results)):
            bases[place] = addresses[number]
        stream = torch._C._cuda_getCurrentRawStream(piece.device.index) if self._is_gpu else 0
        is_capturing = self._is_gpu and torch.cuda.is_current_stream_capturing()
        scratch = None
        for stage in staged.stages:
            if stage.scratch_bytes:
                scratch = self._grown(scratch, stage.scratch_bytes)
                bases[SCRATCH] = scratch.data_ptr()
            for number in stage.new_results:
                results[number] = result = empty(*self._layouts[number])
                bases[first_result + number] = result.data_ptr()
            for number in stage.overwritten_parameters:
                bases[FIRST_PARAMETER + number] = take_over(arguments, number)
            staged.queue(stage, bases, stream, is_capturing)
            for number in stage.spent_parameters:
                arguments[number] = None
        return results

    def _grown(self, scratch: Tensor | None, size: int) -> Tensor:
        """On the CPU torch caches no memory, so its scratch would be mapped and faulted in on each call."""
        if self._is_gpu:
            grown = self._empty((size,), (1,), torch.uint8)
        else:
            grown = torch.from_numpy(np.asarray(self._staged.device.empty(size)))
        if scratch is not None:
            grown[: len(scratch)].copy_(scratch)
        return grown

    def _run_emulated(self, arguments: list[Any], addresses: list[int]) -> list[Any]:
        """The emulator has memory of its own, so the tensors are copied there and back."""
        loaded, host = self._emulated, devices.host_device()
        inputs = [
            host.read(address, shape.nbytes).view(shape.dtype.numpy).reshape(shape.dims)
            for address, shape in zip(addresses, loaded.program.parameters)
        ]
        results = {number: self._empty(*layout) for number, layout in self._layouts.items()}
        results.update(
            enumerate((arguments[number] for number in self._piece.mutated), len(self._piece.results))
        )
        for number, values in enumerate(map(np.asarray, loaded(inputs))):
            host.write(results[number].data_ptr(), values.ctypes.data, values.nbytes)
        return [results[number] for number in range(len(results))]

    def _check(self, passed: Tensor) -> None:
        """On a GPU a failure is a device-side assertion, as in eager mode, so that nothing waits."""
        checks = self._piece.checks
        if self._is_gpu:
            torch._assert_async(passed[-1], checks[0].message if len(checks) == 1 else _ANY_FAILURE)
            return
        for holds, check in zip(passed.tolist(), checks):
            if not holds:
                raise check.error(check.message)


def _wait_before_unloading(device: torch.device, _staged: StagedProgram) -> None:
    """The runtime waits only for its own stream, so this keeps the program loaded until torch's are idle."""
    torch.cuda.synchronize(device)
