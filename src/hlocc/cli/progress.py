"""A progress bar for the reference interpreter, which takes minutes on a large model."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from hlocc.ir import Computation, Instruction, Module, ops

_MULTIPLY_ADDS_PER_ELEMENT = 30  # BLAS does about so many while NumPy passes over one element
_ELEMENTS_PER_CALL = 3000  # and so many pass in the time that any instruction takes
_NEARLY_DONE = 0.99


@contextlib.contextmanager
def progress_bar(module: Module) -> Iterator[Callable[[Instruction], None]]:
    """Gives a function to call after each instruction. The bar shows only on a terminal, and vanishes at the end."""
    console, total, done = Console(stderr=True), _total_cost(module), 0.0
    columns = "interpreting", BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def advance(inst: Instruction) -> None:
            nonlocal done
            done += _cost(inst)
            bar.update(task, completed=min(done / total, _NEARLY_DONE), description=inst.opcode)

        yield advance


def _cost(inst: Instruction) -> float:
    """The time that the interpreter takes, in passes over one element, without that of any loop, call or branch."""
    op = inst.op
    if op.takes_tuples or op.is_layout or not inst.operands:
        return _ELEMENTS_PER_CALL
    elements = sum(leaf.size for x in (inst, *inst.operands) for leaf in x.shape.leaves())
    depth = 0
    if isinstance(op, ops.Contraction):
        depth = math.prod(inst.operands[0].dims[axis] for axis in op.lhs_contracting_dims)
    elif isinstance(op, ops.Convolution):
        depth = inst.operands[1].shape.size // max(inst.dims[op.dim_labels.output_feature], 1)
    return _ELEMENTS_PER_CALL + elements + inst.shape.size * depth / _MULTIPLY_ADDS_PER_ELEMENT


def _likely_trips(condition: Computation) -> int:
    """The constant that a loop's counter is compared with, if there is one."""
    constants = (x.op.literal.array for x in condition.root.operands if isinstance(x.op, ops.Constant))
    return max([1, *(int(x) for x in constants if x.dtype.kind in "iu" and not x.ndim)])


def _total_cost(module: Module) -> float:
    @functools.cache
    def total(computation: Computation) -> float:
        return sum(
            _cost(inst) + nested(inst.op) for inst in computation.instructions if inst.opcode != "parameter"
        )

    def nested(op: ops.Op) -> float:
        if isinstance(op, ops.Iteration):
            return _likely_trips(op.condition) * (total(op.condition) + total(op.body))
        return max(map(total, op.called())) if isinstance(op, ops.Call | ops.Branching) else 0

    return max(total(module.entry), 1)
