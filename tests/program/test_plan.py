"""The plan as an IR: its printer, its verifier, and the switches of its passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlocc
from hlocc import frontend, pipeline
from hlocc.driver import Compilation
from hlocc.options import Options
from hlocc.plan.printer import print_plan
from hlocc.plan.verifier import InvalidPlanError, verify_plan
from hlocc.targets import parse_target

X = np.random.default_rng(0).standard_normal((40, 300), np.float32)


def mixing_loop(x):
    return lax.fori_loop(0, 9, lambda _, v: jnp.sin(v[::-1]) + v, x[0])


def two_reductions(x):
    def step(_, v):
        return v.mean(1, keepdims=True)[::-1] + jnp.cos(v[::-1]).mean(0)[::-1]

    return lax.fori_loop(0, 9, step, jnp.tile(x, (4, 1)))


# For each switch, a program whose plan it changes.
AFFECTED = {
    "grouping": jax.nn.softmax,
    "interleaving": lambda x: (lambda p: p * p[:, ::-1] + p[:, :1])(x.reshape(-1, 3)),
    "epilogues": lambda x: jnp.tanh(x @ x.T),
    "loop-kernels": lambda x: lax.fori_loop(0, 999, lambda _, v: jnp.sin(v), x),
    "batch-launches": lambda x: [y.sum(1) for y in lax.optimization_barrier((x, -x))],
    "pace-loops": lambda x: lax.fori_loop(0, 10**7 + 1, lambda _, v: jnp.sin(v[::-1]) + v, x[0]),
    "persistent-kernels": mixing_loop,
    "horizontal-fusion": two_reductions,
}


def compilation(function, *disabled):
    module = frontend.parse(jax.jit(function).lower(X).as_text())
    return Compilation(module, parse_target("gfx942"), Options(disabled, libraries=False))


def test_each_switch_has_a_program():
    elsewhere = {"overlap-collectives", "bulk-copies"}
    assert {*AFFECTED, *elsewhere} == set(pipeline.OPTIONAL_PASSES) - set(pipeline.PASSES)


@pytest.mark.parametrize("name", AFFECTED)
def test_a_switch_changes_the_kernels(name):
    on, off = (compilation(AFFECTED[name], *disabled).assignment for disabled in ([], [name]))
    assert on.specs != off.specs


def test_results_do_not_depend_on_the_switches():
    def function(x):
        return [each(x) for name, each in AFFECTED.items() if name != "pace-loops"]

    results = hlocc.compile(jax.jit(function).lower(X), target="cpu", disable_passes=list(AFFECTED))(X)
    for result, expected in zip(jax.tree.leaves(results), jax.tree.leaves(jax.jit(function)(X)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def test_the_text_shows_what_a_persistent_kernel_runs():
    text = print_plan(compilation(mixing_loop).plan)
    assert text.startswith("entry(%0: f32[40,300] @argument0) {\n")
    assert "Repeat[FusedKernel#" in text and "\n    repeat 9 times(" in text


def test_plans_are_dumped_beside_the_hlo(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path} --xla_dump_hlo_pass_re=^fuse|assign")
    final = print_plan(compilation(mixing_loop).plan)
    [first], [last] = (
        tmp_path.glob(f"module_0000.*.after_{name}.txt") for name in ("fuse", "assign-buffers")
    )
    assert " loop(" in first.read_text() and last.read_text() == final


def drop_a_step(steps):
    del steps[0]


def repeat_a_step(steps):
    steps.append(steps[0])


def run_backwards(steps):
    steps.reverse()


def wait_for_a_reader(steps):
    steps[0].after.append(steps[-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_step, "never written"),
        (repeat_a_step, "written twice"),
        (run_backwards, "its buffer does not hold it"),
        (wait_for_a_reader, "wait for each other"),
    ],
)
def test_the_verifier_finds_a_broken_plan(damage, message):
    plan = compilation(lambda x: x - x.sum(0)[::-1]).plan
    damage(plan.steps)
    with pytest.raises(InvalidPlanError, match=message):
        verify_plan(plan)
