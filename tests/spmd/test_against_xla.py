"""The partitioner against XLA's, in processes of their own since each needs eight devices."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("jax")


def run(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("seeds", [(0, 6), pytest.param((6, 300), marks=pytest.mark.slow)])
def test_random_programs_with_random_shardings(seeds):
    assert "wrong: []" in run("random_sharded.py", *seeds)


@pytest.mark.parametrize(
    "arguments", [("data", "fsdp+tensor/scan"), pytest.param(("--values",), marks=pytest.mark.slow)]
)
def test_transformer_steps_are_sharded_as_by_xla_and_cost_no_more(arguments):
    cases = list(map(json.loads, run("transformer_steps.py", *arguments).splitlines()))
    assert len(cases) >= 2
    for case in cases:
        assert case["same_shardings"], case
        assert 0 < case["bytes"][0] <= case["bytes"][1], case
        assert case["scratch"][0] <= 1.1 * case["scratch"][1], case
