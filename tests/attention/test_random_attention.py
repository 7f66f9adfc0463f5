"""Random attention programs and their gradients are fused, and agree with the unfused program.

The oracle is the interpreter, since XLA's own fusions give NaN for some of these.
`PYTHONPATH=tests python tests/attention/test_random_attention.py TARGET FIRST LAST` tries any range of seeds.
"""

import sys

import jax
import numpy as np
import pytest
from random_attentions import LARGE_SIZES, SIZES, random_attention
from support import EMULATED, TARGETS, device_of

import hlocc
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.passes.pipeline import optimize
from hlocc.targets import parse_target

TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 4e-2}
RESULTS = ("output", "query gradient", "key gradient", "value gradient")


def fault(case, target):
    """What is wrong with the compiled program, or None."""
    arguments = case.arguments()
    text = jax.jit(case.function, keep_unused=True).lower(*arguments).as_text()
    notes = [note for _, note in optimize(parse(text), Context(parse_target(target), Options())).notes]
    if len(notes) != 1 or "gradient are fused" not in notes[0]:
        return f"not fused: {notes}"
    results = hlocc.compile(text, target)(*arguments, device=device_of(target))
    # Where one key has all the weight, a score's gradient is a difference of equal numbers, which
    # leaves a rounding error. The gradients of the queries and keys multiply it by the magnitude.
    floors = (1, case.magnitude * case.depth**0.5, case.magnitude * case.depth**0.5, 1)
    for name, ours, theirs, floor in zip(RESULTS, results, interpret(parse(text), arguments), floors):
        ours, theirs = np.asarray(ours).astype(float), theirs.astype(float)
        is_finite = np.isfinite(theirs)
        limit = TOLERANCES[case.dtype] * np.abs(theirs[is_finite]).max(initial=floor)
        with np.errstate(invalid="ignore"):
            is_right = np.where(is_finite, np.abs(ours - theirs) <= limit, ~np.isfinite(ours))
        if len(wrong := np.argwhere(~is_right)):
            at = tuple(wrong[0].tolist())
            return f"the {name} is wrong in {len(wrong)} places, first {ours[at]} for {theirs[at]} at {at}"
    return None


def report(seed, target):
    case = random_attention(seed, SIZES if device_of(target) == "emulator" else SIZES + LARGE_SIZES)
    found = fault(case, target)
    return found and f"seed {seed} on {target}: {found}\n  {case}"


def seeds():
    for target in TARGETS:
        quick, count = (1, 40) if target in EMULATED else (8, 400)
        first = 1000 * TARGETS.index(target)
        for number in range(count):
            yield pytest.param(target, first + number, marks=() if number < quick else pytest.mark.slow)


@pytest.mark.parametrize("target, seed", list(seeds()))
def test_fused_agrees_with_unfused(target, seed):
    failure = report(seed, target)
    assert not failure, failure


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        if failure := report(seed, sys.argv[1]):
            failures += 1
            print(failure, flush=True)
    sys.exit(failures > 0)
