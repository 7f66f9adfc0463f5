"""A custom call whose operands, results or configuration do not fit gets a user's error."""

import json
import random

import pytest

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.ir import Shape, build, dtypes, ops
from hlocc.kernels import all_families
from hlocc.kernels.linalg import lapack_calls
from hlocc.passes.expand import custom_calls

TYPES = [dtypes.F32, dtypes.F32, dtypes.F32, dtypes.C64, dtypes.S32, dtypes.U32]
SETTINGS = {
    "uplo": 76,
    "lower": True,
    "side": 76,
    "diag": 78,
    "trans_x": 78,
    "left": True,
    "transpose": False,
    "reduction_dim": 0,
}
CONFIGS = ["", "[", "[]", "1,1", '{"lower": "yes"}', *[json.dumps(SETTINGS)] * 8]


def random_call(target, rng):
    dtype = rng.choice(TYPES)

    def shape():
        dims = tuple(rng.choices([0, 1, 2, 2, 2, 2, 3], k=rng.choice([0, 1, 1, 2, 2, 2, 3])))
        return Shape(dtype if rng.random() < 0.8 else rng.choice(TYPES), dims)

    operands = [build.parameter(n, shape()) for n in range(rng.choice([0, 1, 1, 1, 2, 2, 3, 4, 4]))]
    results = [shape() for _ in range(rng.randint(1, 5))]
    comparator = build.trace("order", [Shape(dtype)] * 4, lambda a, b, *_: build.compare("GT", a, b))
    call = ops.CustomCall(target, rng.choice(CONFIGS), rng.choice([None, comparator]))
    return build.make(call, *operands, shape=Shape.tuple_of(results) if len(results) > 1 else results[0])


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_random_call_is_expanded_or_refused(count):
    for target in sorted(all_families().custom_calls):
        rng, refused = random.Random(target), 0
        for _ in range(count):
            call = random_call(target, rng)
            try:
                assert custom_calls.custom_call(call, all_families().custom_calls).inst.shape == call.shape
            except (InvalidProgramError, UnsupportedError):
                refused += 1
        assert refused, target


def test_a_fault_of_hlocc_is_not_blamed_on_the_program(monkeypatch):
    monkeypatch.setattr(lapack_calls, "unpack", lambda a: a.missing)
    call = build.make(ops.CustomCall("Qr"), build.parameter(0, Shape(dtypes.F32, (2, 2))))
    with pytest.raises(AttributeError):
        custom_calls.custom_call(call, all_families().custom_calls)
