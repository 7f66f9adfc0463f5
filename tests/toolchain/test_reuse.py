"""What a compile takes from earlier ones."""

import gc
import logging
import re

import numpy as np
import pytest
from sample_kernels import Text, store

import hlocc
from hlocc import driver, frontend
from hlocc.errors import ToolchainError
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain import compile_kernels, find_tools, jobs

pytestmark = pytest.mark.usefixtures("cache_folder")

ADD = "add {\na = f32[] parameter(0)\nb = f32[] parameter(1)\nROOT c = f32[] add(a, b)\n}"


def layers(count, last="tanh", name="x"):
    lines = [f"{name}0 = f32[64,64] parameter(0)", "zero = f32[] constant(0)"]
    for n in range(count):
        lines += [
            f"sum{n} = f32[64] reduce({name}{n}, zero), dimensions={{0}}, to_apply=add",
            f"wide{n} = f32[64,64] broadcast(sum{n}), dimensions={{0}}",
            f"less{n} = f32[64,64] subtract({name}{n}, wide{n})",
            f"{name}{n + 1} = f32[64,64] {last if n == count - 1 else 'tanh'}(less{n})",
        ]
    return "\n".join([f"HloModule {name}", ADD, "ENTRY main {", *lines[:-1], "ROOT " + lines[-1], "}"])


def kernels_compiled(text, caplog):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "hlocc.cache"):
        hlocc.compile(text, target="cpu")
    return sum(map(int, re.findall(r"(\d+) compiled", caplog.text)))


def test_only_what_changed_is_compiled(caplog):
    assert kernels_compiled(layers(4), caplog) > 1
    assert kernels_compiled(layers(4, name="renamed"), caplog) == 0
    assert kernels_compiled(layers(40), caplog) == 0
    assert kernels_compiled(layers(4, last="sine"), caplog) == 1


def test_a_kernels_bytes_do_not_depend_on_its_company():
    """Sums, pads and transposes have constants of several sizes, and a sine calls the C library."""
    lines, results = ["x = f32[48,40] parameter(0)", "zero = f32[] constant(0)"], []
    for n, opcode in enumerate(("tanh", "sine", "negate", "exponential"), 1):
        lines += [
            f"part{n} = f32[{8 * n},40] slice(x), slice={{[0:{8 * n}], [0:40]}}",
            f"y{n} = f32[{8 * n},40] {opcode}(part{n})",
            f"sum{n} = f32[{8 * n}] reduce(part{n}, zero), dimensions={{1}}, to_apply=add",
            f"pad{n} = f32[48,{40 + n}] pad(x, zero), padding=0_0x{n}_0",
            f"turned{n} = f32[40,{8 * n}] transpose(part{n}), dimensions={{1,0}}",
        ]
        results += f"y{n}", f"sum{n}", f"pad{n}", f"turned{n}"
    text = "\n".join(
        ["HloModule m", ADD, "ENTRY main {", *lines, f"ROOT all = tuple({', '.join(results)})", "}"]
    )
    target = parse_target("cpu")
    specs = driver.Compilation(
        frontend.parse(text), target, Options(disable_passes=("grouping",))
    ).assignment.specs
    setting = jobs.Setting(target, find_tools(target))
    together = jobs.build_cpu_kernels({f"k{n}": spec for n, spec in enumerate(specs)}, setting)
    assert len(specs) > 8
    assert together == [jobs.build_kernel(spec, f"k{n}", setting) for n, spec in enumerate(specs)]


def test_a_kernel_that_fails_among_many_is_the_one_named(monkeypatch):
    monkeypatch.setenv("HLOCC_WORKERS", "1")
    specs = [store(1000 + n) for n in range(12)]
    broken = Text("this is not LLVM's text, and is long")
    with pytest.raises(ToolchainError, match="LLVM rejects") as caught:
        compile_kernels([*specs, broken], parse_target("cpu"))
    assert caught.value.spec == broken


def test_a_small_product_runs_on_one_thread_with_a_large_ones_code(caplog):
    def product(size):
        dot = "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
        return f"x = f32[{size},{size}] parameter(0)  y = {dot}"

    assert [kernels_compiled(product(size), caplog) for size in (256, 64)] == [1, 0]
    for size, tasks in (256, 256), (64, 1):
        executable = hlocc.compile(product(size), target="cpu")
        x = np.random.default_rng(0).integers(-9, 9, (size, size)).astype(np.float32)
        assert [kernel.grid[0] for kernel in executable.kernels] == [tasks]
        np.testing.assert_array_equal(executable(x)[0], x @ x)


@pytest.mark.parametrize(("target", "device"), [("cpu", None), ("gfx942", "emulator")])
def test_executables_with_the_same_code_are_independent(target, device):
    x = np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64) / 64
    first, second = (hlocc.compile(layers(1), target=target) for _ in range(2))
    for executable in (first, second):
        executable(x, device=device)
    del first
    gc.collect()
    np.testing.assert_allclose(second(x, device=device)[0], np.tanh(x - x.sum(0)[:, None]), atol=1e-6)
