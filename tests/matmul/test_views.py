"""Every GPU kernel reads both operands through a view with a cast, a transpose and a dynamic slice."""

import numpy as np
import pytest

from hlocc import api, driver
from hlocc.ir import Module, Shape, build, dtypes
from hlocc.kernels.matmul.op import Matmul
from hlocc.kernels.matmul.plans import Gemv, MatrixUnit, Simt
from hlocc.kernels.matmul.problem import Problem, Start, View
from hlocc.options import Options
from hlocc.targets import parse_target

LAYERS, M, N, K = 3, 4, 24, 40
PLANS = [
    MatrixUnit(rows=16, columns=16, depth=16, warps=1, stages=2),
    Simt(rows=32, columns=32, depth=16, warps=4),
    Gemv(rows=M, columns=128, depth=64, warps=4, thread_columns=4),
]


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: type(plan).__name__)
def test_layers_of_both_operands_are_read_in_place(plan):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (LAYERS, M, K)).astype(np.float32)
    w = rng.integers(-128, 128, (LAYERS, N, K), np.int8)
    lhs = View(dtypes.F32, (), row=K, column=1, starts=(Start(dtypes.S32, LAYERS - 1, M * K),))
    rhs = View(dtypes.S8, (), row=1, column=K, starts=(Start(dtypes.S32, LAYERS - 1, N * K),))
    problem = Problem((), M, N, K, lhs, rhs, View(dtypes.F32, (), row=N, column=1), dtypes.F32, exact=True)

    def product(*operands):
        results = Shape.tuple_of([Shape(dtypes.F32, (M, N))])
        return build.element(build.make(Matmul((problem,), plan), *operands, shape=results), 0)

    shapes = [Shape(dtypes.F32, x.shape), Shape(dtypes.S8, w.shape), Shape(dtypes.S32), Shape(dtypes.S32)]
    module = Module("layers", build.trace("main", shapes, product))
    program = driver.Compilation(module, parse_target("gfx942"), Options(libraries=False)).program
    for i, j in ((1, 7), (-1, 1)):
        (result,) = api.Executable([program])(x, w, np.int32(i), np.int32(j), device="emulator")
        expected = x.take(i, axis=0, mode="clip") @ w.take(j, axis=0, mode="clip").T
        np.testing.assert_array_equal(np.asarray(result), expected)
