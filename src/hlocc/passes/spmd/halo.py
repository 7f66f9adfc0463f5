"""Halo exchange: gives each device the stretch of a split dimension that its part of a windowed op reads."""

from typing import NamedTuple

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir.array import Array, where
from hlocc.passes.spmd.device import Device, Team, padded, resized
from hlocc.passes.spmd.factors import Window


class _Piece(NamedTuple):
    """What devices take from the block that lies `distance` places after their own."""

    distance: int
    start: int  # within that block
    end: int
    takers: list[int]  # positions in the team


class Halo:
    """The reads of `members` devices from a dimension of `size` elements, when they split a factor."""

    def __init__(self, window: Window, size: int, factor_size: int, members: int) -> None:
        self._size, self._block, self._members = size, ceil_div(size, members), members
        steps = ceil_div(factor_size, members)
        self._length = (steps - 1) * abs(window.stride) + window.span
        self._starts = np.zeros(members, np.int64)
        reads: dict[int, list[tuple[int, int, int]]] = {}
        for member in range(members):
            first, last = member * steps, (member + 1) * steps - 1
            self._starts[member] = window.offset + min(first * window.stride, last * window.stride)
            if first >= factor_size:
                continue
            low, high = sorted(window.offset + n * window.stride for n in (first, min(last, factor_size - 1)))
            low, high = max(low, 0), min(high + window.span, size)
            for owner in range(low // self._block, ceil_div(high, self._block)) if low < high else ():
                origin = owner * self._block
                read = max(low - origin, 0), min(high - origin, self._block), member
                reads.setdefault(owner - member, []).append(read)
        self._pieces = [
            _Piece(distance, min(starts), max(ends), list(takers))
            for distance, found in sorted(reads.items())
            for starts, ends, takers in [zip(*found)]
        ]

    @property
    def received(self) -> int:
        """The most elements of the dimension that a device gets from others."""
        return sum(piece.end - piece.start for piece in self._pieces if piece.distance)

    def from_blocks(self, device: Device, x: Array, dim: int, team: Team, background: Array) -> Array:
        """Returns this device's stretch of a split array, with `background` where it passes the ends."""
        result = background.broadcast(resized(x.dims, dim, self._length))
        for distance, start, end, takers in self._pieces:
            part = padded(x, dim, -start, end - self._block)
            if distance:
                part = device.permute(part, [(g[n + distance], g[n]) for g in team.groups for n in takers])
            origins = (np.arange(self._members) + distance) * self._block + start
            ends = np.where(np.isin(np.arange(self._members), takers), origins + end - start, origins)
            result = self._placed(device, part, dim, team, origins, np.minimum(ends, self._size), result)
        return result

    def from_whole(self, device: Device, x: Array, dim: int, team: Team, background: Array) -> Array:
        """The same, where every device has all of the dimension."""
        origins, result = (
            np.zeros(self._members, np.int64),
            background.broadcast(resized(x.dims, dim, self._length)),
        )
        return self._placed(device, x, dim, team, origins, origins + self._size, result)

    def _placed(
        self,
        device: Device,
        part: Array,
        dim: int,
        team: Team,
        origins: np.ndarray,
        ends: np.ndarray,
        old: Array,
    ) -> Array:
        """Overwrites `old` with the part, which for each member covers `origins` to `ends` of the whole dimension."""
        lows, highs = origins - self._starts, ends - self._starts
        overlaps = np.maximum(lows, 0) < np.minimum(highs, self._length)
        if not overlaps.any():
            return old
        shifts = np.where(overlaps, -lows, -lows[overlaps][0])
        new = device.window(part, dim, shifts[team.positions], self._length)
        if (lows <= 0).all() and (highs >= self._length).all():
            return new
        index = device.indices(new.dims, dim, -lows[team.positions])
        return where(
            (index >= 0) & (index < device.own((highs - lows)[team.positions]).astype(index.dtype)), new, old
        )
