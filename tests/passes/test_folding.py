import numpy as np

from hlocc.interpreter import interpret
from hlocc.ir import Computation, Module, Shape, build, dtypes, ops
from hlocc.options import Options
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context
from hlocc.passes.folding import fold_constants
from hlocc.targets import parse_target

GIANT = Shape(dtypes.F32, (1 << 20, 1 << 20))


def folded(root):
    module = Module("m", Computation.of("main", [], root))
    fold_constants(module, Context(parse_target("cpu"), Options()))
    dce(module)
    return module


def opcodes(module):
    return [inst.opcode for inst in module.entry.instructions]


def test_arithmetic_on_constants_becomes_a_constant():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    flipped = build.transpose(build.constant(x), (1, 0))
    module = folded(build.sum_over(build.make("multiply", flipped, build.full(flipped.shape, 2)), [1]))
    assert opcodes(module) == ["constant"]
    np.testing.assert_array_equal(interpret(module, [])[0], 2 * x.sum(0))


def test_giant_splats_fold_as_scalars():
    module = folded(build.transpose(build.make("add", build.full(GIANT, 1), build.full(GIANT, 2)), (1, 0)))
    assert opcodes(module) == ["constant", "broadcast"]
    assert module.entry.instructions[0].op.literal.array == 3


def test_a_uniform_constant_becomes_a_splat_but_mixed_zeros_do_not():
    assert opcodes(folded(build.constant(np.ones(100, np.float32)))) == ["constant", "broadcast"]
    assert opcodes(folded(build.constant(np.float32([0.0, -0.0, 0.0])))) == ["constant"]


def test_masks_and_their_reductions_are_never_materialized():
    mask = build.convert(build.compare("LE", build.iota(GIANT, 0), build.iota(GIANT, 1)), dtypes.F32)
    assert {"iota", "compare", "reduce"} <= set(opcodes(folded(build.sum_over(mask, [0, 1]))))
    small = Shape(dtypes.S32, (8, 8))
    assert "compare" in opcodes(folded(build.compare("LE", build.iota(small, 0), build.iota(small, 1))))


def test_quantized_weights_stay_small():
    weights = build.constant(np.arange(10_000).astype(np.int8))
    assert opcodes(folded(build.convert(weights, dtypes.F32))) == ["constant", "convert"]


def test_work_past_the_budget_is_left_to_the_device():
    x = build.constant(np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024))
    square = build.make(ops.Dot(lhs_contracting_dims=(1,), rhs_contracting_dims=(0,)), x, x, shape=x.shape)
    assert opcodes(folded(square)) == ["constant", "dot"]
