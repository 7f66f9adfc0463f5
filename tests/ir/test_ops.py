"""The declarations of ops, and building with them."""

import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from hlocc.errors import InvalidProgramError, ParseError
from hlocc.frontend import parse
from hlocc.interpreter import interpret, machine
from hlocc.ir import Instruction, Module, Shape, array, build, dtypes, ops
from hlocc.ir.verifier import verify
from hlocc.kernels import all_families

F32 = dtypes.F32
all_families()  # they declare the internal ops


def test_every_op_has_a_meaning():
    for opcode, cls in ops.OPS.items():
        if issubclass(cls, ops.InternalOp):
            assert cls.decompose is not ops.InternalOp.decompose, opcode
        elif not issubclass(cls, ops.Parameter | ops.SizeOp):  # the front end pads the latter away
            assert machine._Machine({})._meaning(Instruction(object.__new__(cls), Shape(F32))), opcode


def test_ops_are_values():
    distinct = [
        ops.Transpose((1, 0)),
        ops.Reverse((1, 0)),
        ops.Reverse((0,)),
        ops.plain("add"),
        ops.plain("or"),
    ]
    assert len({*distinct, *pickle.loads(pickle.dumps(distinct))}) == len(distinct)
    for op in distinct:
        with pytest.raises(FrozenInstanceError):
            setattr(op, next(iter(vars(op))), None)


def test_the_callees_of_an_op_can_be_replaced():
    add, larger = build.combiner("add", F32), build.combiner("maximum", F32)
    assert ops.Switch((add, add)).map_called(lambda _: larger).called() == [larger, larger]
    assert ops.Reduce((0,), to_apply=add).map_called(lambda _: larger) == ops.Reduce((0,), to_apply=larger)
    assert ops.CustomCall("f").map_called(lambda _: larger).called() == []


@pytest.mark.parametrize("op", [ops.Reverse([0]), ops.Reverse((np.int64(0),)), ops.Reverse((False,))])
def test_the_verifier_checks_the_types_of_attributes(op):
    module = Module("m", build.trace("main", [Shape(F32, (4,))], lambda x: build.make(op, x)))
    with pytest.raises(InvalidProgramError, match="the attribute dimensions cannot be"):
        verify(module)


def test_a_module_is_built_from_arrays():
    def function(x, rows):
        e = array.exp(x - x.reduce("maximum", -np.inf, -1, keepdims=True))
        softmax = e / e.sum(-1, keepdims=True)
        return x.put(rows, softmax.cumsum(-1).flip(0), "add")

    module = Module("m", array.trace("main", [Shape(F32, (3, 5)), Shape(dtypes.S32, (3,))], function))
    verify(module)
    x, rows = np.random.default_rng(0).standard_normal((3, 5), np.float32), np.array([2, 0, 2], np.int32)
    expected = x.copy()
    np.add.at(expected, rows, (np.exp(x) / np.exp(x).sum(-1, keepdims=True)).cumsum(-1)[::-1])
    np.testing.assert_allclose(interpret(module, [x, rows])[0], expected, rtol=1e-5)


VIEW = "View(dtype=f32, batch=(), row=2, column=1)"
PROBLEM = (
    f"Problem(batch=(), m=2, n=2, k=2, lhs={VIEW}, rhs={VIEW}, result={VIEW}, operand_type=f32, exact=True)"
)


@pytest.mark.parametrize(
    ("problems", "error", "message"),
    [
        (f"({PROBLEM.replace('k=2', 'k=3')},)", InvalidProgramError, "does not lie within"),
        (f"({VIEW},)", InvalidProgramError, "the attribute problems cannot be"),
        ("(print(end=1),)", ParseError, "cannot read problems"),
        ("(", ParseError, "cannot read problems"),
    ],
)
def test_a_malformed_internal_op_is_refused(problems, error, message):
    text = f"""ENTRY main {{
        x = f32[2,2] parameter(0)
        ROOT y = (f32[2,2]) matmul(x, x), problems="{problems}", plan="CpuGemmPlan(split_k=1)"
    }}"""
    with pytest.raises(error, match=message):
        parse(text)


def test_a_fresh_process_reads_internal_ops(tmp_path):
    plan = 'plan="CpuGemmPlan(split_k=1)"'
    path = tmp_path / "optimized.hlo"
    path.write_text(f'y = (f32[2,2]) matmul(f32[2,2] a, f32[2,2] b), problems="({PROBLEM},)", {plan}')
    command = [sys.executable, "-m", "hlocc", "opt", path, "--passes", "none"]
    assert plan in subprocess.run(command, capture_output=True, text=True, check=True).stdout
