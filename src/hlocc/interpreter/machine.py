"""Runs computations: control flow, and scalar computations applied to whole arrays."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlocc.errors import UnsupportedError, UsageError
from hlocc.interpreter import combining, elementwise, factorizations, movement, numerical
from hlocc.interpreter.random_bits import generate_bits, threefry
from hlocc.interpreter.values import Meaning, NDArray, Value, convert, leaves, one_or_tuple, widest
from hlocc.ir import Computation, Instruction, Module, Shape, build, ops

_PLAIN: dict[str, Meaning] = {
    **elementwise.MEANINGS,
    **movement.MEANINGS,
    **numerical.MEANINGS,
    **factorizations.MEANINGS,
    "rng-bit-generator": generate_bits,
}
# On scalars, these mean the same when each scalar is replaced by an array.
_LIFTABLE = {*elementwise.MEANINGS, "parameter", "constant", "tuple", "get-tuple-element", "copy", "call"}
_SCALAR_IDENTITIES = ("reshape", "broadcast")

AfterStep = Callable[[Instruction, Value], object]


def interpret(
    module: Module,
    arguments: Sequence[Any],
    custom_calls: Mapping[str, Callable[..., Value]] | None = None,
    after_step: AfterStep | None = None,
) -> list[NDArray]:
    """Returns the flat results of `module` for flat `arguments`, on one device.

    `custom_calls` gives, by target, a function of the instruction and its operands' values.
    `after_step` sees each instruction and its value, but for those of scalar computations that run on whole arrays.
    """
    shapes = [leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()]
    arrays = [np.asarray(argument) for argument in arguments]
    if len(arrays) != len(shapes):
        raise UsageError(f"the program takes {len(shapes)} argument(s), but was given {len(arrays)}")
    for number, (x, shape) in enumerate(zip(arrays, shapes)):
        if (x.dtype, x.shape) != (shape.dtype.numpy, shape.dims):
            raise UsageError(f"argument {number} must be {shape}, not {x.dtype}{list(x.shape)}")
    if module.replicas * module.partitions > 1:
        raise UnsupportedError("the reference interpreter runs programs for one device only")
    supply = iter(arrays)
    with np.errstate(all="ignore"):
        values = [_nested(parameter.shape, supply) for parameter in module.entry.parameters]
        result = _Machine(custom_calls or {}, after_step).run(module.entry, values)
    return [np.array(leaf, order="C") for leaf in leaves(result)]


def evaluate(inst: Instruction, operands: Sequence[Value]) -> Value:
    """Returns the value of one instruction: an array, perhaps a read-only view, or a tuple of values."""
    with np.errstate(all="ignore"):
        return _Machine({}).step(inst, operands)


def _nested(shape: Shape, supply: Iterator[NDArray]) -> Value:
    return tuple(_nested(part, supply) for part in shape.elements) if shape.is_tuple else next(supply)


def _is_liftable(computation: Computation) -> bool:
    return all(
        (inst.opcode in _LIFTABLE or inst.opcode in _SCALAR_IDENTITIES)
        and not any(leaf.dims for leaf in inst.shape.leaves())
        and all(map(_is_liftable, inst.called()))
        for inst in computation.instructions
    )


class _Machine:
    def __init__(
        self, custom_calls: Mapping[str, Callable[..., Value]], after_step: AfterStep | None = None
    ) -> None:
        self.custom_calls, self.after_step = custom_calls, after_step
        self.random: np.random.Generator | None = None
        self.random_state = ops.FIRST_RANDOM_STATE
        self.last_uses: dict[Computation, dict[Instruction, Instruction]] = {}
        self.liftable: dict[Computation, bool] = {}

    def run(self, computation: Computation, arguments: Sequence[Value], lifted: bool = False) -> Value:
        if computation not in self.last_uses:
            uses = {operand: inst for inst in computation.instructions for operand in inst.operands}
            uses.pop(computation.root, None)
            self.last_uses[computation] = uses
        last_use = self.last_uses[computation]
        values = dict(zip(computation.parameters, arguments))
        for inst in computation.instructions:
            if inst.opcode == "parameter":
                continue
            operands = [values[operand] for operand in inst.operands]
            if lifted and inst.opcode in _SCALAR_IDENTITIES:
                values[inst] = operands[0]
            elif lifted and isinstance(inst.op, ops.Call):
                values[inst] = self.run(inst.op.to_apply, operands, lifted)
            else:
                values[inst] = self.step(inst, operands)
            if self.after_step and not lifted:
                self.after_step(inst, values[inst])
            for operand in inst.operands:
                if last_use.get(operand) is inst:
                    values.pop(operand, None)
        return values[computation.root]

    def step(self, inst: Instruction, operands: Sequence[Value]) -> Value:
        result = self._meaning(inst)(inst, *operands)
        if not isinstance(result, tuple):
            return np.asarray(result)  # NumPy turns arrays of rank 0 into its scalars
        return tuple(part if isinstance(part, tuple) else np.asarray(part) for part in result)

    def apply(self, computation: Computation, arguments: Sequence[NDArray]) -> list[NDArray]:
        dims = arguments[0].shape
        if computation not in self.liftable:
            self.liftable[computation] = _is_liftable(computation)
        if self.liftable[computation]:
            results = leaves(self.run(computation, arguments, lifted=True))
            return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
        results = [np.empty(dims, leaf.dtype.numpy) for leaf in computation.root.shape.leaves()]
        for index in np.ndindex(dims):
            for x, value in zip(
                results, leaves(self.run(computation, [np.asarray(a[index]) for a in arguments]))
            ):
                x[index] = value
        return results

    def _meaning(self, inst: Instruction) -> Meaning:
        opcode = inst.opcode
        if opcode in _PLAIN:
            return _PLAIN[opcode]
        if opcode in combining.MEANINGS:
            return partial(combining.MEANINGS[opcode], self.apply)
        if opcode in _STATEFUL:
            return partial(_STATEFUL[opcode], self)
        if opcode in _ON_ONE_DEVICE:
            return _ON_ONE_DEVICE[opcode]
        if isinstance(inst.op, ops.InternalOp):
            return lambda inst, *operands: self.run(build.decomposition(inst), operands)
        raise UnsupportedError(f"the reference interpreter does not know the op {opcode!r}")

    def call(self, inst: Instruction, *operands: Value) -> Value:
        return self.run(inst.op_as(ops.Call).to_apply, operands)

    def while_(self, inst: Instruction, state: Value) -> Value:
        op = inst.op_as(ops.While)
        while self.run(op.condition, [state]):
            state = self.run(op.body, [state])
        return state

    def loop(self, inst: Instruction, *state: Value) -> Value:
        op = inst.op_as(ops.Loop)
        for _ in itertools.count() if op.trip_count is None else range(op.trip_count):
            if op.trip_count is None and not self.run(op.condition, state):
                break
            state = self.run(op.body, state)
        return state

    def branch(self, inst: Instruction, selector: NDArray, *operands: Value) -> Value:
        branches = inst.op_as(ops.Branching).branches
        index = int(not selector) if selector.dtype == np.bool_ else int(selector)
        index = index if 0 <= index < len(branches) else len(branches) - 1
        return self.run(branches[index], operands if inst.opcode == "switch" else [operands[index]])

    def custom_call(self, inst: Instruction, *operands: Value) -> Value:
        target = inst.op_as(ops.CustomCall).target
        if target in self.custom_calls:
            result = self.custom_calls[target](inst, *operands)
            return () if result is None else result
        if target in _CUSTOM_CALLS:
            return _CUSTOM_CALLS[target](inst, *operands)
        raise UnsupportedError(f"the reference interpreter does not know the custom call {target!r}")

    def advance(self, inst: Instruction, *_: Value) -> NDArray:
        state, self.random_state = (
            self.random_state,
            (self.random_state + inst.op_as(ops.RngGetAndUpdateState).delta) % 2**64,
        )
        return np.array([state, 0], np.uint64)

    def rng(self, inst: Instruction, a: NDArray, b: NDArray) -> NDArray:
        """Draws random numbers. Only the distribution is specified, so compiled code draws other numbers."""
        random = self.random = self.random or np.random.default_rng(0)
        a, b = widest(a), widest(b)
        if inst.op_as(ops.Rng).distribution == "normal":
            return convert(a + b * random.standard_normal(inst.dims), inst.dtype)
        if not inst.dtype.is_float:
            return convert(random.integers(a, np.maximum(b, a + 1), inst.dims, a.dtype), inst.dtype)
        drawn = convert(a + (b - a) * random.random(inst.dims), inst.dtype)
        return np.where(widest(drawn) < b, drawn, convert(a, inst.dtype))


def _own_share(inst: Instruction, *operands: NDArray) -> Value:
    results = [convert(x, leaf.dtype) for x, leaf in zip(operands, inst.shape.leaves())]
    return tuple(results) if inst.shape.is_tuple else results[0]


def _permute(inst: Instruction, *operands: NDArray) -> Value:
    receives = (0, 0) in inst.op_as(ops.CollectivePermute).source_target_pairs
    return one_or_tuple([x if receives else np.zeros_like(x) for x in operands])


def _top_k(inst: Instruction, x: NDArray) -> Value:
    return _PLAIN["topk"](Instruction(ops.TopK(inst.shape.elements[0].dims[-1]), inst.shape), x)


def _digamma_of_jax(inst: Instruction, x: NDArray) -> Value:
    """Returns JAX's digamma, which is infinite at zero, where CHLO's is NaN."""
    return np.where(x == 0, convert(-1 / widest(x), inst.dtype), _PLAIN["digamma"](inst, x))


# Calls to factorizations are left out: most have many right answers, so no one of them can be a reference.
_CUSTOM_CALLS: dict[str, Meaning] = {
    "TopK": _top_k,
    "mhlo.topk": _top_k,
    "mhlo.erf": _PLAIN["erf"],
    "mhlo.tan": _PLAIN["tan"],
    **{f"{vendor}_lgamma_ffi": _PLAIN["lgamma"] for vendor in ("cpu", "cu", "hip")},
    **{f"{vendor}_digamma_ffi": _digamma_of_jax for vendor in ("cpu", "cu", "hip")},
    **{f"{vendor}_threefry2x32_ffi": lambda inst, *words: threefry(*words) for vendor in ("cu", "hip")},
}
_STATEFUL: dict[str, Meaning] = {
    "call": _Machine.call,
    "while": _Machine.while_,
    "loop": _Machine.loop,
    "conditional": _Machine.branch,
    "switch": _Machine.branch,
    "custom-call": _Machine.custom_call,
    "rng": _Machine.rng,
    "rng-get-and-update-state": _Machine.advance,
}
_ON_ONE_DEVICE: dict[str, Meaning] = {
    **dict.fromkeys(("replica-id", "partition-id"), lambda inst: np.zeros((), inst.dtype.numpy)),
    **dict.fromkeys(("all-reduce", "reduce-scatter", "all-gather", "all-to-all"), _own_share),
    "collective-broadcast": _own_share,
    **dict.fromkeys(("to-local", "to-global"), lambda inst, x: x),
    "collective-permute": _permute,
}
