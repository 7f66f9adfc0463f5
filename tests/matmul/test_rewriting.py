"""Random programs of dots, moves and arithmetic mean the same once their dots are lowered.

The `matmul` op is evaluated here from its strides, so this needs no kernel and can try many programs.
"""

import numpy as np
import pytest

from hlocc.interpreter import evaluate, interpret
from hlocc.ir import Computation, Module, Shape, build, dtypes, ops
from hlocc.kernels.matmul.select import gemm, select_matmuls
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.targets import parse_target

SIDE = 16
SQUARE = Shape(dtypes.F32, (SIDE, SIDE))


def places(view, *sizes):
    return view.offset + sum(i * stride for i, stride in zip(np.indices(sizes), view.strides()))


def evaluate_matmul(inst, operands):
    count, shapes = inst.op.count, inst.shape.elements
    reads, writes = len(operands) // count, len(shapes) // count
    shares = [(operands[n * reads :][:reads], shapes[n * writes :][:writes]) for n in range(count)]
    return tuple(result for share in shares for result in evaluate_product(inst.op, *share))


def evaluate_product(op, operands, shapes):
    (p,), epilogue = op.problems, op.epilogue
    lhs, rhs, *extras = (np.ravel(x) for x in operands)
    values = [lhs[places(p.lhs, *p.batch, p.m, p.k)] @ rhs[places(p.rhs, *p.batch, p.k, p.n)]]
    values += [x[places(view, *p.batch, p.m, p.n)] for x, view in zip(extras, p.extras)]
    if epilogue:
        known = dict(zip(epilogue.parameters, values))
        for scalar in epilogue.instructions:
            if scalar.opcode == "constant":
                known[scalar] = scalar.op.literal.array
            elif scalar.opcode not in ("parameter", "tuple"):
                function = np.tanh if scalar.opcode == "tanh" else getattr(np, scalar.opcode)
                known[scalar] = function(*(known[x] for x in scalar.operands))
        values = [known[result] for result in epilogue.results]
    results = tuple(np.zeros(shape.dims, np.float32) for shape in shapes)
    for result, value in zip(results, values):  # of a split sum, the first part gets all
        result.ravel()[places(p.result, *p.batch, p.m, p.n)] = value
    return results


def run(module, arguments):
    known = dict(zip(module.entry.parameters, arguments))
    for inst in module.entry.instructions:
        if inst not in known:
            meaning = evaluate_matmul if inst.opcode == "matmul" else evaluate
            known[inst] = meaning(inst, [known[x] for x in inst.operands])
    return known[module.entry.root]


def random_program(rng):
    parameters = [build.parameter(number, SQUARE) for number in range(3)]
    values = list(parameters)

    def pick():
        return values[-min(rng.geometric(0.45), len(values))]

    def summed():
        return (int(rng.integers(2)),)

    def dot():
        axes = {"lhs_contracting_dims": summed(), "rhs_contracting_dims": summed()}
        return build.make(ops.Dot(**axes), pick(), pick(), shape=SQUARE)

    def row():
        first = build.reshape(build.slice_(pick(), (3, 0), (4, SIDE)), (SIDE,))
        return build.broadcast(first, SQUARE.dims, summed())

    def shuffled():
        pieces = build.transpose(build.reshape(pick(), (4, 4, SIDE)), [int(a) for a in rng.permutation(3)])
        return build.reshape(pieces, SQUARE.dims)

    makers = [
        *[dot] * 3,
        *[lambda: build.make(str(rng.choice(["add", "multiply", "maximum"])), pick(), pick())] * 3,
        lambda: build.make("multiply", pick(), build.full(SQUARE, 0.25)),
        lambda: build.make("tanh", pick()),
        lambda: build.make("add", pick(), row()),
        lambda: build.transpose(pick(), (1, 0)),
        shuffled,
    ]
    for _ in range(14):
        values.append(makers[rng.integers(len(makers))]())
    return Module("random", Computation.of("main", parameters, build.pack([values[-1], pick()])))


@pytest.mark.parametrize("target, libraries", [("gfx942", False), ("sm_90", True), ("cpu", False)])
def test_random_programs(target, libraries, monkeypatch):
    # `evaluate_product` multiplies in f32, so its operands stay f32 too. `test_selection` checks the rounding.
    monkeypatch.setattr(gemm, "_rounded_to_tf32", lambda x: x * 1)
    rng, context, epilogues = (
        np.random.default_rng(0),
        Context(parse_target(target), Options(libraries=libraries)),
        0,
    )
    for _ in range(250):
        module = random_program(rng)
        arguments = list(rng.standard_normal((3, SIDE, SIDE), np.float32) / 8)
        expected = interpret(module, arguments)
        select_matmuls(module, context)
        assert all(inst.opcode != "dot" for inst in module.entry.instructions)
        epilogues += sum(
            inst.opcode == "matmul" and bool(inst.op.epilogue) for inst in module.entry.instructions
        )
        for ours, theirs in zip(run(module, arguments), expected):
            assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)
    assert epilogues > 50 or target == "cpu"


@pytest.mark.parametrize("lhs_summed", [0, 1])
@pytest.mark.parametrize("rhs_summed", [0, 1])
def test_odd_sizes_are_padded_to_whole_loads(lhs_summed, rhs_summed):
    rng, k = np.random.default_rng(0), 259
    x, y = rng.standard_normal((257, k), np.float32), rng.standard_normal((k, 263), np.float32)
    arguments = [x if lhs_summed else x.T, y.T if rhs_summed else y]
    parameters = [build.parameter(n, Shape(dtypes.F32, a.shape)) for n, a in enumerate(arguments)]
    axes = {"lhs_contracting_dims": (lhs_summed,), "rhs_contracting_dims": (rhs_summed,)}
    dot = build.make(ops.Dot(**axes), *parameters, shape=Shape(dtypes.F32, (257, 263)))
    module = Module("odd", Computation.of("main", parameters, dot))
    select_matmuls(module, Context(parse_target("gfx942"), Options(libraries=False)))
    (p,) = next(inst for inst in module.entry.instructions if inst.opcode == "matmul").op.problems
    assert all(max(view.strides()) % 4 == 0 for view in (p.lhs, p.rhs, p.result))
    np.testing.assert_allclose(run(module, arguments), x @ y, atol=1e-3)
