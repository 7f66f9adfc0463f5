"""Estimates the seconds that a GEMM takes on a GPU by each method, and the passes over memory around it.

The slowdowns were measured on an H200.
"""

from math import inf, prod

from hlocc.intmath import ceil_div
from hlocc.kernels.matmul.problem import SIDES, Problem, View
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.tiling import is_nvidia_tf32
from hlocc.kernels.precision import uses_tf32
from hlocc.targets import Target

_MAX_GENERATED_SHARE = 0.9  # of the library's time
_MIN_GAINED_LAUNCHES = 3  # in a whole call, to repay compiling a kernel
# The same with bulk copies, where a gain comes from a spared pass, which the cache makes shorter than estimated.
_MAX_BULK_SHARE, _GAINED_LAUNCHES_PER_OPERATION = 0.85, 2
_SUSTAINED_SHARE = 0.7  # of the matrix unit's peak, that the library's best kernels reach
_LIBRARY_SHARE_OF_BULK = 0.93  # of our bare product's time with bulk copies, that those take

# How many times as long as those a product takes.
_GENERATED = 1.2
# Hopper's TF32 instructions read LDS only along K. These go by whether (lhs, rhs) lie so.
_LIBRARY_TF32 = {(True, True): 1.0, (False, True): 1.15, (True, False): 1.28, (False, False): 1.9}
_GENERATED_TF32, _GENERATED_TF32_ACROSS_K = 1.15, 3.5
_GENERATED_TF32_OVERHEAD_K = 128  # starting and finishing a block takes as long as this much of K
# cuBLASLt's TF32 tiles are too large for a small result, and its kernels start slowly.
_LIBRARY_TILE = 128
# With up to so many tiles for a compute unit, the library is at least so many times as slow.
_LIBRARY_TF32_BY_TILES = ((0.5, 1.7), (1.25, 1.35))
_LIBRARY_TF32_START_LAUNCHES = 0.5
# A generated kernel's epilogue overlaps with little, and few threads wait for its loads.
_EPILOGUE_OPERATION, _EPILOGUE_LOAD = 3.3, 2.3


def _matrices(p: Problem) -> list[tuple[View, int]]:
    """Each operand and the result, with its bytes."""
    sizes = [*((p.view(side), prod(p.dims(side))) for side in SIDES), (p.result, p.result_size)]
    return [(view, size * view.dtype.itemsize) for view, size in sizes]


def _seconds(p: Problem, target: Target, slowdown: float, launches: float = 1) -> float:
    machine = target.machine
    slowdown *= machine.slowdown(
        "tf32" if uses_tf32(target, p.operand_type, p.exact) else p.operand_type.name
    )
    multiplying = machine.seconds(multiply_adds=p.result_size * p.k * slowdown / _SUSTAINED_SHARE)
    moving = machine.seconds(nbytes=sum(nbytes for _, nbytes in _matrices(p)))
    return machine.seconds(launches=launches) + max(multiplying, moving)


def library_seconds(p: Problem, target: Target, in_bulk: float = inf) -> float:
    """`in_bulk` is our own time with bulk copies, which the library beats wherever it has a good kernel."""
    best = _LIBRARY_SHARE_OF_BULK * in_bulk
    if not (uses_tf32(target, p.operand_type, p.exact) and target.family == "hopper"):
        return min(_seconds(p, target, 1), best)
    slowdown = _LIBRARY_TF32[p.lies_along_k("lhs"), p.lies_along_k("rhs")]
    tiles = p.batches * ceil_div(p.m, _LIBRARY_TILE) * ceil_div(p.n, _LIBRARY_TILE)
    for tiles_per_unit, least in _LIBRARY_TF32_BY_TILES:
        if tiles <= tiles_per_unit * target.compute_units:
            return _seconds(p, target, max(slowdown, least), 1 + _LIBRARY_TF32_START_LAUNCHES)
    return min(_seconds(p, target, slowdown), best)


def generated_seconds(p: Problem, target: Target) -> float:
    if not is_nvidia_tf32(p, target):
        return _seconds(p, target, _GENERATED)
    if not any(map(p.lies_along_k, SIDES)):
        return _seconds(p, target, _GENERATED_TF32_ACROSS_K)
    return _seconds(p, target, _GENERATED_TF32 * (1 + _GENERATED_TF32_OVERHEAD_K / p.k))


def copy_seconds(nbytes: int, target: Target) -> float:
    return target.machine.seconds(launches=1, nbytes=2 * nbytes)


def slice_copies_seconds(p: Problem, target: Target) -> float:
    """What it takes to copy the matrices that a library cannot reach where they lie."""
    extras = [(view, p.result_size * view.dtype.itemsize) for view in p.extras if view.is_full]
    return sum(copy_seconds(nbytes, target) for view, nbytes in _matrices(p) + extras if not view.is_strided)


def epilogue_seconds(fused: Epilogue, p: Problem, target: Target, *, is_generated: bool) -> float:
    """What an epilogue adds to the time of a kernel that does nothing else meanwhile."""
    operations = _EPILOGUE_OPERATION * fused.operations() if is_generated else 0
    loaded = fused.loaded_bytes() * (_EPILOGUE_LOAD if is_generated else 1)
    nbytes = loaded + fused.stored_bytes() - p.result.dtype.itemsize  # the product's are counted with it
    return target.machine.seconds(nbytes=nbytes * p.result_size, operations=operations * p.result_size)


def leftover_seconds(fused: Epilogue, whole: Epilogue, p: Problem, target: Target) -> float:
    """The time of the kernel that does the rest of the `whole` epilogue, after the `fused` part."""
    if fused.operations() >= whole.operations():
        return 0
    read = fused.stored_bytes() + whole.loaded_bytes() - fused.loaded_bytes()
    written = whole.stored_bytes() - (fused.stored_bytes() if whole.outputs[0] in fused.outputs else 0)
    return target.machine.seconds(launches=1, nbytes=(read + written) * p.result_size)


def repays_generating(generated: float, library: float, runs: int, target: Target) -> bool:
    """Whether a kernel that runs so many times in a call gains enough on the library to be compiled."""
    is_clear = generated < _MAX_GENERATED_SHARE * library
    return is_clear and runs * (library - generated) >= target.machine.seconds(launches=_MIN_GAINED_LAUNCHES)


def repays_bulk_copies(generated: float, library: float, runs: int, fused: Epilogue, target: Target) -> bool:
    """The same for a kernel with bulk copies, whose large tile makes each operation of an epilogue slow to compile."""
    least = target.machine.seconds(
        launches=_MIN_GAINED_LAUNCHES + _GAINED_LAUNCHES_PER_OPERATION * fused.operations()
    )
    return generated < _MAX_BULK_SHARE * library and runs * (library - generated) >= least
