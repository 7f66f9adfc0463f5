"""Reductions and scans across the lanes of a vector, of a wave and of a block.

Each works on a list of values that an associative `combine` merges together, as a maximum with its index.
"""

from collections.abc import Callable, Sequence

from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.functions import minimum, select, select_each
from hlocc.dsl.value import Value
from hlocc.intmath import log2, next_power_of_two
from hlocc.ir.dtypes import U32, unsigned

_VOTE_ON_BIT = (
    "and.b32 t, $1, {mask}; setp.ne.u32 p, t, 0; vote.ballot.sync.b32 t, p, -1; "
    "@!p not.b32 t, t; and.b32 m, m, t; "
)

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def add(xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
    """The `combine` of sums."""
    return [x + y for x, y in zip(xs, ys)]


def reduce_lanes(values: Sequence[Value], combine: Combine) -> list[Value]:
    """Scalars from vectors, by halves."""
    lanes = max(value.lanes for value in values)
    values = [value.splat(lanes) for value in values]
    while lanes % 2 == 0:
        lanes //= 2
        values = combine([value[:lanes] for value in values], [value[lanes:] for value in values])
    totals: Sequence[Value] = [value[0] for value in values]
    for lane in range(1, lanes):
        totals = combine(totals, [value[lane] for value in values])
    return list(totals)


def reduce_wave(
    k: KernelBuilder, values: Sequence[Value], combine: Combine, width: int, stride: int = 1
) -> list[Value]:
    """A butterfly over the lanes that are `stride` apart, in each aligned run of `width`. All get the result."""
    for bit in range(log2(stride), log2(width)):
        values = combine(values, [k.shuffle_xor(value, 1 << bit) for value in values])
    return list(values)


def reduce_team(
    k: KernelBuilder, values: Sequence[Value], combine: Combine, team: int, identity: Sequence[Value] = ()
) -> list[Value]:
    """Combines the scalars of each run of `team` threads, and gives all of them the result.

    A team is a power of two within a wave, or whole waves. If their number is not a power of two, `identity`
    fills it up. Waves meet through shared memory, so a barrier must come before this code runs again.
    """
    wave_size = k.target.wave_size
    values = reduce_wave(k, values, combine, min(team, wave_size))
    waves = team // wave_size
    if waves <= 1:
        return values
    partials = [k.shared(value.dtype, k.threads // wave_size) for value in values]
    with k.when(k.lane == 0):
        for partial, value in zip(partials, values):
            partial[k.wave] = value
    k.barrier()
    width = next_power_of_two(waves)
    own = k.thread & width - 1
    first = k.thread // team * waves if team < k.threads else 0
    if width == waves:
        return reduce_wave(k, [partial[own + first] for partial in partials], combine, width)
    values = [partial[minimum(own, waves - 1) + first] for partial in partials]
    return reduce_wave(k, select_each(own < waves, values, identity), combine, width)


def shuffle_up(k: KernelBuilder, value: Value, distance: int) -> Value:
    """The value of the lane `distance` below, wrapping around."""
    return k.shuffle(value, (k.lane - distance) & k.target.wave_size - 1)


def match_lanes(k: KernelBuilder, value: Value, bits: int) -> Value:
    """A mask of the wave's lanes whose u32 has the same low bits as this lane's."""
    if k.target.vendor == "nvidia":  # LLVM would make twice the instructions of the loop below
        votes = "".join(_VOTE_ON_BIT.format(mask=1 << bit) for bit in range(bits))
        assembly = f"{{ .reg .pred p; .reg .b32 t, m; mov.b32 m, -1; {votes}mov.b32 $0, m; }}"
        call = f'call i32 asm sideeffect "{assembly}", "=r,r"({value}) convergent'
        return Value(value.writer, value.writer.effect(call), U32)
    peers = k.constant(-1, unsigned(k.target.wave_size))
    for bit in range(bits):
        is_set = value & 1 << bit != 0
        voters = k.ballot(is_set)
        peers &= select(is_set, voters, ~voters)
    return peers


def scan_wave(k: KernelBuilder, values: Sequence[Value], combine: Combine) -> list[Value]:
    """An inclusive scan: each lane's values, combined with those of all lanes below it."""
    for distance in (1 << step for step in range(log2(k.target.wave_size))):
        combined = combine([shuffle_up(k, value, distance) for value in values], values)
        values = select_each(k.lane >= distance, combined, values)
    return list(values)
