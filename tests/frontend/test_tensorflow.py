"""TensorFlow's programs, against TensorFlow. These run with `--tensorflow PYTHON`, an interpreter that has it."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import hlocc

FUNCTIONS = "captures statistics orders layouts products broadcasts control_flow gradients segments recurrence".split()


@pytest.fixture(scope="module")
def exported(request, tmp_path_factory):
    if not (python := request.config.getoption("--tensorflow")):
        pytest.skip("--tensorflow is not given")
    folder = tmp_path_factory.mktemp("tensorflow")
    subprocess.run(
        [python, Path(__file__).with_name("tensorflow_programs.py"), folder, *FUNCTIONS], check=True
    )
    return folder


def arrays(path):
    return list(np.load(path).values())


def assert_close(actual, expected):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(actual, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "form"),
    # As HLO, a large constant has no values.
    [(name, "model.mlir") for name in FUNCTIONS]
    + [(name, "model.hlo") for name in FUNCTIONS if name != "captures"],
)
def test_a_function_gives_what_tensorflow_gives(exported, name, form):
    executable = hlocc.compile(exported / f"{name}+1" / form, "cpu")
    for folder in (exported / f"{name}+1", exported / f"{name}-1"):
        expected = arrays(folder / "results.npz")
        assert_close(executable(*arrays(folder / "inputs.npz"))[: len(expected)], expected)


def test_a_saved_training_step_updates_the_variables(exported, tmp_path):
    folder = exported / "training_step"
    hlocc.compile(folder / "model.mlir", "cpu").save(tmp_path / "step.hlx")
    step, values = hlocc.load(tmp_path / "step.hlx"), arrays(folder / "inputs.npz")
    results = step(*values)
    assert_close(results[:2], arrays(folder / "results.npz"))
    assert len(step.donations) == len(results) - 2 > 4
    for parameter, result in step.donations.items():
        values[parameter] = results[result]
    assert_close(values, arrays(folder / "after/inputs.npz"))
