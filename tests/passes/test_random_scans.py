"""The loop passes keep the meaning of random scans, with their thresholds lowered so that small ones are changed."""

import numpy as np
import pytest
from random_programs import random_case
from test_random_programs import TARGETS, fault

from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.passes.loops import bookkeeping, slots, write_back
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

KINDS = ["scan_weights", "scan_positions", "scan_caches", "scan_pair", "unrolled_caches"]


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(bookkeeping, "PRODUCTS", ("add",))
    monkeypatch.setattr(write_back, "MIN_SLICE_BYTES", 1)
    monkeypatch.setattr(slots, "MIN_SLOT_BYTES", 1)
    monkeypatch.setattr(slots, "UNFUSED", (*slots.UNFUSED, "add"))


def scan_case(kind, seed):
    return random_case(seed, only=[kind], steps=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 250, 25))])
def test_the_passes_keep_the_meaning(kind, first):
    for seed in range(first, first + 25):
        module, arguments = scan_case(kind, seed)
        context = Context(parse_target(("cpu", "gfx942")[seed % 2]), Options())
        actual, expected = interpret(optimize(module, context), arguments), interpret(module, arguments)
        assert all(np.array_equal(*pair) for pair in zip(actual, expected, strict=True)), f"seed {seed}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30, 3))])
def test_compiled_code_agrees_with_the_interpreter(kind, first):
    for seed in range(first, first + 3):
        assert fault(scan_case(kind, 1000 + seed), TARGETS[seed % len(TARGETS)]) is None, f"seed {seed}"
