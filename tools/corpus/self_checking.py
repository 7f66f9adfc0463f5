"""Runs a StableHLO test that states its own expected results.

The operands of its checks become the program's results, and the checks are made here.
"""

import json
import re

import numpy as np
from cases import CLOSE, COMPILED, PASS, UNSUPPORTED, WRONG, Outcome
from parallel import resolve_grids

from hlocc.frontend import parse
from hlocc.ir import Computation, build, ops
from hlocc.ir.dtypes import BY_NUMPY
from hlocc.passes.inline import inline

# Relative and absolute, by width.
_TOLERANCES = {16: (1e-2, 1e-2), 32: (1e-4, 1e-5), 64: (1e-9, 1e-9)}


def judge(case, setup):
    text = case.text()
    if match := re.search(
        r"\binterpreter\.(?!run_parallel)\w+|check\.expect_serialized_eq", re.sub("//.*", "", text)
    ):
        return Outcome(UNSUPPORTED, f"{match[0]} belongs to StableHLO's interpreter")
    module = parse(text, case.name)
    inline(module)
    can_run = resolve_grids(module, case, setup)
    checks = expose_checks(module)
    executable = setup.compile(module)
    if setup.compile_only or module.entry.parameters or not can_run:
        return Outcome(COMPILED)
    results = setup.run(executable, [])
    return verdict(checks, results) if checks else Outcome(COMPILED, "it ran, but has no check")


def expose_checks(module):
    """Makes the module return the actual and the expected value of each check, and returns the checks."""
    entry = module.entry
    checks = [
        inst
        for inst in entry.instructions
        if isinstance(inst.op, ops.CustomCall) and inst.op.target.startswith("check.")
    ]
    root = build.pack([*(operand for check in checks for operand in check.operands), *entry.results])
    module.entry = Computation.of(entry.name, entry.parameters, root)
    return checks


def verdict(checks, results):
    outcome = Outcome(PASS)
    for check, actual, expected in zip(checks, results[::2], results[1::2]):
        kind, bounds = check.op.target, json.loads(check.op.backend_config or "{}")
        for ours, theirs in zip(_parts(actual), _parts(expected)):
            holds = _holds(kind, bounds, ours, theirs)
            if holds.all():
                continue
            near = holds | _is_near(ours, theirs)
            bad = np.flatnonzero(~(holds if near.all() else near))
            detail = f"{kind}: {bad.size} of {ours.size}, such as {ours[bad[0]]} for {theirs[bad[0]]}"
            if not near.all():
                return Outcome(WRONG, detail)
            outcome = Outcome(CLOSE, detail)
    return outcome


def _parts(array):
    flat = array.reshape(-1)
    return [flat.real.copy(), flat.imag.copy()] if flat.dtype.kind == "c" else [flat]


@np.errstate(all="ignore")
def _holds(kind, bounds, actual, expected):
    if not BY_NUMPY[actual.dtype].is_float:
        return actual == expected
    x, y = actual.astype(np.float64), expected.astype(np.float64)
    if kind == "check.expect_eq":
        return x == y
    if kind == "check.expect_almost_eq":
        within = abs(x - y) <= bounds["tolerance"]
    else:
        distance = abs(_ordinals(actual) - _ordinals(expected))
        within = (bounds["min_ulp_difference"] <= distance) & (distance <= bounds["max_ulp_difference"])
    return np.where(np.isfinite(x) & np.isfinite(y), within, (x == y) | (np.isnan(x) & np.isnan(y)))


def _ordinals(array):
    """Each value's place among those of its type, as Python integers, with both zeros at 0."""
    bits, sign = array.view(f"u{array.itemsize}").astype(object), 1 << BY_NUMPY[array.dtype].bits - 1
    return np.where(bits >= sign, sign - bits, bits)


def _is_near(actual, expected):
    dtype = BY_NUMPY[actual.dtype]
    if not dtype.is_float or dtype.bits not in _TOLERANCES:
        return False
    return np.isclose(actual.astype(float), expected.astype(float), *_TOLERANCES[dtype.bits], equal_nan=True)
