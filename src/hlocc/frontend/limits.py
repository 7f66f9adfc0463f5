"""What an input may hold. Each limit is far above any real program, and stops one that would never finish."""

from hlocc.errors import UnsupportedError
from hlocc.ir import Computation, Module

FILE_BYTES = 2 << 30  # after decompression
NESTING = 64  # of brackets, regions, tuples and calls
RANK = 32
ARRAY_BYTES = 1 << 60
CONSTANT_BYTES = 2 << 30  # of one constant that is not a splat
LIST_LENGTH = 1 << 20  # of an attribute or a result list that the text abbreviates
INSTRUCTIONS = 10_000_000  # once calls are inlined


def check_calls(module: Module, filename: str) -> None:
    depths: dict[Computation, int] = {}
    sizes: dict[Computation, int] = {}
    for computation in module.computations(sealed=True):
        callees = [callee for inst in computation.census.callers for callee in inst.called()]
        depths[computation] = 1 + max((depths[callee] for callee in callees), default=0)
        sizes[computation] = len(computation.instructions) + sum(sizes[callee] for callee in callees)
        if depths[computation] > NESTING:
            raise UnsupportedError(f"{filename}: calls nest deeper than the limit of {NESTING}")
        if sizes[computation] > INSTRUCTIONS:
            raise UnsupportedError(
                f"{filename}: with calls inlined, {computation.name} passes the limit of "
                f"{INSTRUCTIONS:,} instructions"
            )
