"""The kernel that advances the counter behind `rng`: atomically, since threads may run one program at once."""

from hlocc.codegen.ordering.scaffold import Scaffold
from hlocc.codegen.source import LlvmSource
from hlocc.codegen.writer import Reg, integer
from hlocc.fusion.random_state import Advance
from hlocc.ir import dtypes
from hlocc.targets import Target


def emit(advance: Advance, name: str, target: Target) -> LlvmSource:
    kernel = Scaffold(name, target, [], [dtypes.U64, dtypes.U64])
    state, counter = kernel.writes

    def item(_: Reg) -> None:
        step = integer(advance.delta, "i64")
        state.store(0, kernel.w.effect(f"atomicrmw add {counter.start}, {step} monotonic", "i64"))
        state.store(1, integer(0, "i64"))

    return kernel.for_each(1, 1, item)
