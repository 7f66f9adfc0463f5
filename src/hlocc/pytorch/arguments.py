"""Finds where a module can read each tensor that it is given, and copies the few that it cannot read in place."""

import functools
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from hlocc.pytorch import tensors
from hlocc.pytorch.pieces import Argument
from hlocc.runtime.loaded import ARGUMENT_ALIGNMENT


class Placer:
    def __init__(self, arguments: Sequence[Argument], device: torch.device) -> None:
        self._arguments, self._device = arguments, device
        self._strides = [argument.strides for argument in arguments]
        self._unusual = {number for number, x in enumerate(arguments) if _is_unusual(x, device)}

    def addresses(self, given: list[Tensor]) -> list[int]:
        """Each copy replaces its original in `given`. Usually nothing is copied, and two passes show that."""
        addresses = list(map(Tensor.data_ptr, given))
        doubtful: Collection[int] = self._unusual
        is_misaligned = functools.reduce(int.__or__, addresses, 0) % ARGUMENT_ALIGNMENT
        if is_misaligned or list(map(Tensor.stride, given)) != self._strides:
            doubtful = self._unusual.union(
                number
                for number, (tensor, strides) in enumerate(zip(given, self._strides))
                if addresses[number] % ARGUMENT_ALIGNMENT or tensor.stride() != strides
            )
        for number in doubtful:
            given[number], addresses[number] = self._placed(given[number], self._arguments[number])
        return addresses

    def _placed(self, tensor: Tensor, argument: Argument) -> tuple[Tensor, int]:
        spec, window = argument.value.tensor, argument.window
        if spec.device != self._device:  # a number on the CPU, which a fill brings over without a wait
            tensor = torch.full((), tensor.item(), dtype=spec.dtype, device=self._device)
        tensor = tensors.with_strides(tensor.resolve_conj().resolve_neg(), argument.strides)
        lead, size = (window.lead, prod(window.block)) if window else (0, spec.size)
        start, address = tensor.storage_offset() - lead, tensor.data_ptr() - lead * spec.dtype.itemsize
        room = tensor.untyped_storage().nbytes() // spec.dtype.itemsize
        if 0 <= start <= room - size and not address % ARGUMENT_ALIGNMENT:
            return tensor, address
        block = torch.empty(size, dtype=spec.dtype, device=self._device)
        copy = block.as_strided(spec.dims, argument.strides, lead)
        tensors.copy_into(copy, tensor)
        return copy, block.data_ptr()


def take_over(given: list[Any], number: int) -> int:
    """The address at which a dense tensor may be overwritten: its own, or a copy's if anything else holds its memory.

    Autograd does under `retain_graph`, and a hook may. Letting go of the tensor shows whether the memory stays in use.
    """
    tensor = given[number]
    address, size, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    given[number] = storage
    del tensor
    # Memory that is not resizable is NumPy's, or a file's.
    if torch._C._storage_Use_Count(storage._cdata) == 1 and storage.resizable():
        return int(address)
    start = address - storage.data_ptr()
    given[number] = storage[start : start + size].clone()
    return int(given[number].data_ptr())


def _is_unusual(argument: Argument, device: torch.device) -> bool:
    """Whether its data pointer and strides do not tell enough. Any complex tensor may be lazily conjugated."""
    spec = argument.value.tensor
    return bool(argument.window) or spec.is_lazy or spec.dtype.is_complex or spec.device != device
