"""The kernel language against plain Python and NumPy."""

import ctypes
import operator
import random

import numpy as np
import pytest
from gpu_kernels import emulate, setting_for

from hlocc import dsl
from hlocc.dsl import KernelBuilder
from hlocc.ir.dtypes import BF16, F32, S32, U32
from hlocc.native.loader import LoadedCode
from hlocc.targets import Target, parse_target
from hlocc.toolchain.llvm_backend import compile_llvm

WAVE_SIZES = ["gfx942", "gfx1100"]


def run(chip, build, arrays):
    k = KernelBuilder(parse_target(chip))
    build(k)
    source = k.finish("sample")
    kernel = compile_llvm(source, "sample", setting_for(chip))
    if chip != "cpu":
        return emulate(chip, kernel, arrays, source.grid)
    code, pointers = LoadedCode([kernel.binary]), np.array([x.ctypes.data for x in arrays])
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(code.address("sample"))
    function(pointers.ctypes.data, 0, source.grid[0], 1)
    return arrays


def random_statements(rng, depth, in_loop=False):
    """Assignments to three variables, nested in conditions and in loops that may be left early."""
    kinds = ["set", "set", *(["when", "range"] if depth else []), *(["leave"] if in_loop else [])]
    statements = []
    for kind in rng.choices(kinds, k=rng.randint(2, 4)):
        body = (
            random_statements(rng, depth - 1, in_loop or kind == "range") if kind in ("when", "range") else []
        )
        statements.append((kind, rng.randrange(3), rng.randrange(3), body))
    return statements


def interpret(statements, state):
    """Whether the statements left their loop."""
    for kind, a, b, body in statements:
        if kind == "set":
            state[a] = (state[a] * 3 + state[b] + 1) % 1009
        elif kind == "when" and state[a] % 2 and interpret(body, state):
            return True
        elif kind == "range":
            for i in range(state[a] % 4):
                state[b] += i
                if interpret(body, state):
                    break
        elif kind == "leave" and state[a] % 3 == 0:
            return True
    return False


def write(k, statements, state):
    for kind, a, b, body in statements:
        if kind == "set":
            state[a].value = (state[a].value * 3 + state[b].value + 1) % 1009
        elif kind == "when":
            with k.when(state[a].value % 2 != 0):
                write(k, body, state)
        elif kind == "range":
            with k.range(state[a].value % 4) as i:
                state[b].value += i
                write(k, body, state)
        else:
            k.leave_unless(state[a].value % 3 != 0)


@pytest.mark.parametrize("chip", ["gfx1100", "cpu"])
@pytest.mark.parametrize("seed", range(12))
def test_variables_follow_any_nest_of_loops_and_conditions(seed, chip):
    statements = random_statements(random.Random(seed), depth=3)
    starts = np.random.default_rng(seed).integers(0, 1000, (32, 3), np.uint32)

    def build(k):
        x, y = (array.shaped(32, 3) for array in k.arguments([U32], [U32]))
        with k.items(32, work=1) as item:
            state = k.vars([x[item, n] for n in range(3)])
            write(k, statements, state)
            y[item, 0] = dsl.vector(state.values)

    expected = starts.tolist()
    for state in expected:
        interpret(statements, state)
    assert run(chip, build, [starts, np.zeros_like(starts)])[1].tolist() == expected


def test_a_cpus_range_with_known_bounds_runs_as_pythons():
    bounds = [(start, stop, step) for start in (-2, 0, 3) for stop in (-2, 0, 1, 4) for step in (1, 3)]

    def build(k):
        [sums] = k.arguments([], [S32])
        with k.grid(1):
            for number, (start, stop, step) in enumerate(bounds):
                total = k.var(k.constant(0, S32))
                with k.range(k.constant(start, S32), stop, step) as i:
                    total.value += i + 100
                sums[number] = total.value

    [sums] = run("cpu", build, [np.zeros(len(bounds), np.int32)])
    assert sums.tolist() == [sum(i + 100 for i in range(*each)) for each in bounds]


@pytest.mark.parametrize("dtype", [S32, U32])
def test_the_type_decides_whether_an_operation_is_signed(dtype):
    x = np.array([-7, -1, 0, 5, 2**31 - 1], np.int32).view(dtype.numpy)
    pairs = [(operator.lt, operator.lt), (operator.rshift, operator.rshift), (dsl.minimum, np.minimum)]

    def build(k):
        source, results = k.arguments([dtype], [dtype])
        with k.items(5, work=1) as item:
            for n, (ours, _) in enumerate(pairs):
                results.shaped(3, 5)[n, item] = ours(source[item], 3).to(dtype)

    results = run("gfx942", build, [x, np.zeros((3, 5), dtype.numpy)])[1]
    np.testing.assert_array_equal(results, [theirs(x, 3) for _, theirs in pairs])


@pytest.mark.parametrize("chip", WAVE_SIZES)
def test_a_team_of_three_waves_sums_the_columns_of_a_transposed_view(chip):
    team = 3 * parse_target(chip).wave_size
    x = np.random.default_rng(0).integers(-9, 9, (500, 4)).astype(BF16.numpy)

    def build(k):
        source, sums = k.arguments([BF16], [F32])
        with k.items(4, work=500, team=team, threads=team) as column:
            zero = k.constant(0.0, F32)
            total = k.var(zero)
            with k.strided(500) as row:
                total.value += source.shaped(500, 4).transposed[column, row]
            [whole] = dsl.reduce_team(k, [total.value], dsl.add, team, identity=[zero])
            with k.when(k.is_first_thread):
                sums[column] = whole

    np.testing.assert_array_equal(run(chip, build, [x, np.zeros(4, "f")])[1], x.astype("f").sum(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k, x: k.constant(1, S32) + k.constant(1, U32), "do not mix"),
        (lambda k, x: x[0] > 0 and x[1] > 0, "unknown while it is built"),
        (lambda k, x: k.thread > -1, "unsigned value"),
        (lambda k, x: x.store(0, k.thread), "stored into an array of f32"),
        (lambda k, x: x.vectors(4)[0] + x.vectors(2)[0], "2 lanes"),
    ],
)
def test_mistakes_are_found_while_the_kernel_is_built(mistake, message):
    k = KernelBuilder(parse_target("cpu"))
    with pytest.raises(TypeError, match=message):
        mistake(k, k.arguments([], [F32])[0])


@pytest.mark.parametrize("chip", WAVE_SIZES)
def test_blocks_that_do_not_fit_along_x_are_folded_into_z(chip, monkeypatch):
    def build(k):
        [visits] = k.arguments([], [U32])
        with k.grid(11, 64) as block, k.when(k.is_first_thread):
            visits[block] = visits[block] + block + 1

    monkeypatch.setattr(Target, "max_grid_blocks", lambda target, threads: 4)
    [visits] = run(chip, build, [np.zeros(11, np.uint32)])
    np.testing.assert_array_equal(visits, np.arange(1, 12))
