"""Random attention programs and their gradients are fused, and agree with the unfused program.

`PYTHONPATH=tests python tests/attention/test_random_attention.py TARGET FIRST LAST` tries any range of seeds.
"""

import sys

import pytest
from random_attentions import LARGE_SIZES, SIZES, fault, random_attention
from support import EMULATED, TARGETS, device_of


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
