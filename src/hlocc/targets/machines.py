"""The speeds of each family of chips. Only the H100's were measured.

AMD's bandwidths and matrix rates are the peaks on its data sheets, which real kernels stay below. A guessed vector
rate is three quarters of 64 lanes a compute unit at each clock tick.
"""

from functools import partial

from hlocc.targets import tiles
from hlocc.targets.machine import Machine, documented, guess, measured

MIB = 1 << 20

_amd = partial(
    Machine, cache_latency=guess(200e-9), launch_seconds=guess(4e-6), round_trip_seconds=guess(20e-6)
)
_WMMA_SLOWDOWNS = (("f32", 4), ("f64", 128))  # both by vector instructions

RADEON_VII = _amd(
    card="Radeon VII",
    compute_units=60,
    clock=documented(1.75e9),
    bandwidth=documented(1.0e12),
    cache_bytes=documented(4 * MIB),
    cache_bandwidth=guess(1.7e12),
    vector_rate=guess(5e12),
    matrix_rate=guess(13e12),
    slowdowns=(("f64", 4),),
)
MI100 = _amd(
    card="Instinct MI100",
    compute_units=120,
    clock=documented(1.5e9),
    bandwidth=documented(1.2e12),
    cache_bytes=documented(8 * MIB),
    cache_bandwidth=guess(2.5e12),
    vector_rate=guess(8.6e12),
    matrix_rate=documented(184.6e12),
    slowdowns=(("bf16", 2), ("f32", 4), ("f64", 16)),
    tiles=tiles.CDNA,
)
MI250X = _amd(
    card="Instinct MI250X, one die",
    compute_units=110,
    clock=documented(1.7e9),
    bandwidth=documented(1.6e12),
    cache_bytes=documented(8 * MIB),
    cache_bandwidth=guess(4e12),
    vector_rate=guess(9e12),
    matrix_rate=documented(191.5e12),
    slowdowns=(("f32", 4), ("f64", 4)),
    tiles=tiles.CDNA,
)
MI300X = _amd(
    card="Instinct MI300X",
    compute_units=304,
    dies=8,
    clock=documented(2.1e9),
    bandwidth=documented(5.3e12),
    cache_bytes=documented(256 * MIB),
    cache_bandwidth=guess(10e12),
    vector_rate=guess(30.6e12),
    matrix_rate=documented(1307e12),
    slowdowns=(("s8", 0.5), ("tf32", 2), ("f32", 8), ("f64", 8)),
    tiles=tiles.CDNA3,
)
MI355X = _amd(
    card="Instinct MI355X",
    compute_units=256,
    dies=8,
    clock=documented(2.4e9),
    bandwidth=documented(8e12),
    cache_bytes=documented(256 * MIB),
    cache_bandwidth=guess(12e12),
    vector_rate=guess(29.5e12),
    matrix_rate=documented(2517e12),
    slowdowns=(("s8", 0.5), ("f32", 16), ("f64", 32)),
    tiles=tiles.CDNA3,
)
RX_5700_XT = _amd(
    card="Radeon RX 5700 XT",
    compute_units=40,
    clock=documented(1.9e9),
    bandwidth=documented(448e9),
    cache_bytes=documented(4 * MIB),
    cache_bandwidth=guess(1.5e12),
    vector_rate=guess(3.6e12),
    matrix_rate=guess(9.7e12),
    slowdowns=(("f64", 16),),
)
RX_6900_XT = _amd(
    card="Radeon RX 6900 XT",
    compute_units=80,
    clock=documented(2.25e9),
    bandwidth=documented(512e9),
    cache_bytes=documented(128 * MIB),
    cache_bandwidth=guess(1.7e12),
    vector_rate=guess(8.6e12),
    matrix_rate=guess(23e12),
    slowdowns=(("f64", 16),),
)
RX_7900_XTX = _amd(
    card="Radeon RX 7900 XTX",
    compute_units=96,
    clock=documented(2.5e9),
    bandwidth=documented(960e9),
    cache_bytes=documented(96 * MIB),
    cache_bandwidth=guess(2.7e12),
    vector_rate=guess(11.5e12),
    matrix_rate=documented(123e12),
    slowdowns=_WMMA_SLOWDOWNS,
    tiles=tiles.RDNA3,
)
RX_7600 = _amd(
    card="Radeon RX 7600",
    compute_units=32,
    clock=documented(2.65e9),
    bandwidth=documented(288e9),
    cache_bytes=documented(32 * MIB),
    cache_bandwidth=guess(0.9e12),
    vector_rate=guess(4.1e12),
    matrix_rate=documented(43.5e12),
    slowdowns=_WMMA_SLOWDOWNS,
    tiles=tiles.RDNA3,
)
RX_9070_XT = _amd(
    card="Radeon RX 9070 XT",
    compute_units=64,
    clock=documented(2.97e9),
    bandwidth=documented(640e9),
    cache_bytes=documented(64 * MIB),
    cache_bandwidth=guess(2.2e12),
    vector_rate=guess(9.1e12),
    matrix_rate=documented(195e12),
    slowdowns=(("s8", 0.5), ("f32", 8), ("f64", 256)),
    tiles=tiles.RDNA4,
)

# APUs share the CPU's memory, whose speed depends on the machine.
VEGA_8 = _amd(
    card="Radeon Vega 8",
    compute_units=8,
    clock=documented(2e9),
    bandwidth=guess(51e9),
    cache_bytes=documented(1 * MIB),
    cache_bandwidth=guess(0.25e12),
    vector_rate=guess(0.77e12),
    matrix_rate=guess(2e12),
    slowdowns=(("f64", 16),),
)
RADEON_680M = _amd(
    card="Radeon 680M",
    compute_units=12,
    clock=documented(2.2e9),
    bandwidth=guess(77e9),
    cache_bytes=documented(2 * MIB),
    cache_bandwidth=guess(0.6e12),
    vector_rate=guess(1.27e12),
    matrix_rate=guess(3.4e12),
    slowdowns=(("f64", 16),),
)
RADEON_890M = _amd(
    card="Radeon 890M",
    compute_units=16,
    clock=documented(2.9e9),
    bandwidth=guess(120e9),
    cache_bytes=documented(2 * MIB),
    cache_bandwidth=guess(0.9e12),
    vector_rate=guess(2.2e12),
    matrix_rate=guess(23.8e12),
    slowdowns=_WMMA_SLOWDOWNS,
    tiles=tiles.RDNA3,
)
RADEON_8060S = _amd(
    card="Radeon 8060S",
    compute_units=40,
    clock=documented(2.9e9),
    bandwidth=documented(256e9),
    cache_bytes=documented(32 * MIB),
    cache_bandwidth=guess(1e12),
    vector_rate=guess(5.6e12),
    matrix_rate=guess(59.4e12),
    slowdowns=_WMMA_SLOWDOWNS,
    tiles=tiles.RDNA3,
)

# It stands for all of NVIDIA's chips, since the thresholds for all were set on it.
H100 = Machine(
    card="H100 SXM",
    compute_units=132,
    clock=guess(1.755e9),
    bandwidth=measured(3.0e12),
    cache_bytes=documented(50 * MIB),
    cache_bandwidth=guess(5.5e12),
    cache_latency=guess(175e-9),
    vector_rate=guess(24.05e12),
    matrix_rate=guess(943e12),  # the data sheet's, at a clock that lasts under load
    launch_seconds=guess(2.8e-6),
    round_trip_seconds=guess(8.4e-6),
    slowdowns=(("s8", 0.5), ("tf32", 2), ("f32", 16), ("f64", 16)),
    tiles=tiles.HOPPER,
)

# A CPU calls a kernel as a function, which costs next to nothing.
CPU = Machine(
    card="a CPU with AVX2",
    compute_units=4,
    clock=guess(3e9),
    bandwidth=guess(32e9),
    cache_bytes=guess(16 * MIB),
    cache_bandwidth=guess(128e9),
    cache_latency=guess(10e-9),
    vector_rate=guess(48.1e9),
    matrix_rate=guess(384e9),
    launch_seconds=guess(0),
    round_trip_seconds=guess(0),
    slowdowns=(("f64", 2),),
)
