"""A comparator that is not recognized still sorts rightly, but slowly, so recognition has its own tests."""

import numpy as np
import pytest

from hlocc.frontend import parse
from hlocc.ir import Shape, build, dtypes
from hlocc.kernels.sort.keys import keys_of
from hlocc.loops.elements import scalar_function
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target


def directions(comparator):
    keys = keys_of(scalar_function(comparator))
    return keys and [key.descending for key in keys]


@pytest.mark.parametrize(
    ("less", "expected"),
    [
        (lambda a, b, c, d: build.compare("LT", a, b), [False]),
        (lambda a, b, c, d: build.compare("LT", d, c), [True]),
        (lambda a, b, c, d: build.compare("GE", build.make("add", a, c), build.make("add", b, d)), [True]),
        (lambda a, b, c, d: build.compare("LT", a, d), None),
        (lambda a, b, c, d: build.compare("LT", build.make("add", a, d), build.make("add", b, c)), None),
        (lambda a, b, c, d: build.compare("LT", build.make("abs", a), b), None),
    ],
)
def test_both_sides_must_be_one_function_of_one_position(less, expected):
    assert directions(build.trace("less", [Shape(dtypes.F32)] * 4, less)) == expected


@pytest.mark.parametrize("count", [1, 3])
def test_jaxs_comparators_are_still_keys_after_the_passes(count):
    jax = pytest.importorskip("jax")
    arrays = [np.zeros(8, dtype) for dtype in (np.float32, np.int32, jax.numpy.bfloat16)]
    module = parse(jax.jit(lambda *xs: jax.lax.sort(xs, num_keys=count)).lower(*arrays).as_text())
    entry = optimize(module, Context(parse_target("cpu"), Options())).entry
    [sort] = [inst for inst in entry.instructions if inst.opcode == "sort"]
    assert directions(sort.op.to_apply) == [False] * count
