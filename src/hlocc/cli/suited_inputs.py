"""Random inputs that suit what a program does with them.

Standard normal numbers make a real model's results NaN: some land under a square root, as variances, and the rest
grow with each layer until they overflow. So each parameter is followed to its uses.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hlocc.cli.arrays import random_inputs
from hlocc.ir import Computation, Instruction, Module, Shape, ops
from hlocc.passes.inline import inline

# By opcode, the operand that should lie between 0 and 1.
_RESTRICTED = {
    **dict.fromkeys("sqrt rsqrt log log2 log-plus-one power asin acos atanh erf-inv".split(), 0),
    "divide": 1,
}
_KEEPS_SIGN = ("add", "multiply", "divide", "maximum", "minimum", "select")
_LOWEST_POSITIVE = 0.25
_SMALL = 0.1


class Uses:
    """What a program does with its parameters, by their flat numbers."""

    def __init__(self, source: Module) -> None:
        module = Module(source.name, source.entry)
        inline(module)
        self.fan_ins: dict[int, int] = {}  # of weights: how many products each sum over them has
        self.positive: set[int] = set()
        self._numbers = {parameter: number for number, parameter in enumerate(module.entry.parameters)}
        self._arguments: dict[Instruction, Instruction] = {}  # for the parameters of loops and branches
        self._seen_for_sign: set[Instruction] = set()
        self._visit(module.entry)

    def _visit(self, computation: Computation) -> None:
        for inst in computation.instructions:
            if isinstance(inst.op, ops.Loop | ops.Switch):
                for callee in inst.called():
                    given = inst.operands[len(inst.operands) - len(callee.parameters) :]
                    self._arguments.update(zip(callee.parameters, given))
                    self._visit(callee)
            elif isinstance(inst.op, ops.Contraction | ops.Convolution):
                self._note_factors(inst)
            elif inst.opcode in _RESTRICTED and inst.dtype.is_float and not _is_whole_power(inst):
                operand = inst.operands[_RESTRICTED[inst.opcode]]
                self.positive.update(self._sources(operand, _signed_operands, self._seen_for_sign))

    def _note_factors(self, inst: Instruction) -> None:
        """The weights are the right factor if that is a parameter, and else the left. The first use decides."""
        lhs, rhs, op = *inst.operands[:2], inst.op
        if isinstance(op, ops.Convolution):
            fan_in = rhs.shape.size // max(rhs.dims[op.dim_labels.kernel_output], 1)
        else:
            fan_in = math.prod(lhs.dims[axis] for axis in inst.op_as(ops.Contraction).lhs_contracting_dims)
        for factor in (rhs, lhs):
            for number in (numbers := list(self._sources(factor, _viewed_operands, set()))):
                self.fan_ins.setdefault(number, max(fan_in, 1))
            fan_in = 1 if numbers else fan_in

    def _sources(
        self,
        value: Instruction,
        through: Callable[[Instruction], Sequence[Instruction]],
        seen: set[Instruction],
    ) -> Iterator[int]:
        pending = [value]
        while pending:
            if (inst := pending.pop()) not in seen:
                seen.add(inst)
                if inst in self._numbers:
                    yield self._numbers[inst]
                pending += [self._arguments[inst]] if inst in self._arguments else through(inst)


def _viewed_operands(inst: Instruction) -> Sequence[Instruction]:
    """The operands whose elements an instruction only moves or rounds."""
    if isinstance(inst.op, ops.GetTupleElement) and isinstance((barrier := inst.operands[0]).op, ops.Barrier):
        return [barrier.operands[inst.op.index]]
    if inst.opcode == "concatenate":
        return inst.operands
    is_view = inst.op.is_movement or inst.opcode in ("convert", "reduce-precision")
    return inst.operands[:1] if is_view and inst.opcode != "gather" else ()


def _signed_operands(inst: Instruction) -> Sequence[Instruction]:
    """The operands that must be positive for an instruction to be so. Those of a square need not."""
    if inst.opcode in _KEEPS_SIGN and not (inst.opcode == "multiply" and len(set(inst.operands)) == 1):
        return inst.operands
    return _viewed_operands(inst)


def _is_whole_power(inst: Instruction) -> bool:
    exponent = inst.operands[-1]
    while exponent.opcode == "broadcast":
        [exponent] = exponent.operands
    if inst.opcode != "power" or not isinstance(exponent.op, ops.Constant):
        return False
    return not np.any(exponent.op.literal.array.astype(np.float64) % 1)


def suited_inputs(shapes: Sequence[Shape], seed: int, uses: Uses, *, is_cautious: bool) -> list[np.ndarray]:
    """`random_inputs`, with weights that keep the variance of their inputs, and positive numbers where needed.

    Cautious inputs are all positive, and the floats are small. They test less, so they are the second choice.
    """
    arrays, generator = random_inputs(shapes, seed), np.random.default_rng([seed, 1])
    for number, (values, shape) in enumerate(zip(arrays, shapes)):
        fan_in, is_positive = uses.fan_ins.get(number, 1), is_cautious or number in uses.positive
        if shape.dtype.is_float and is_positive:
            scale = (_SMALL if is_cautious else 1) / fan_in
            values = (
                _LOWEST_POSITIVE + (1 - _LOWEST_POSITIVE) * generator.random(shape.dims, np.float32)
            ) * scale
        elif shape.dtype.is_float and fan_in > 1:
            values = values.astype(np.float64 if shape.dtype.bits == 64 else np.float32) / math.sqrt(fan_in)
        elif shape.dtype.is_integer and is_positive:
            values = np.maximum(values.astype(np.int8), 1)
        arrays[number] = np.asarray(values).astype(shape.dtype.numpy, copy=False)
    return arrays
