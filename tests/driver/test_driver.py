"""A built module as the way in, the stages of a compilation, and what a user of .hlx files imports."""

import gc
import subprocess
import sys

import numpy as np
from support import STORED

import hlocc
from hlocc import driver, timings
from hlocc.ir import Instruction, Location, Module, Shape, build, dtypes
from hlocc.options import Options
from hlocc.targets import parse_target

CPU = parse_target("cpu")


def built(names, size=37):
    """`-exp(x)`, made without a parser."""
    entry = build.trace(
        "main", [Shape(dtypes.F32, (size,))], lambda x: build.make("negate", build.make("exponential", x))
    )
    for line, (inst, name) in enumerate(zip(entry.instructions, names, strict=True), 1):
        inst.name, inst.location = name, Location(f"{names[-1]}.py", line)
    return Module("built", entry)


def compiled(module):
    with timings.recording() as phases:
        return driver.compile_module(module, CPU, Options()), phases


def test_a_built_module_is_cached_by_its_structure_and_keeps_its_own_names():
    first, phases = compiled(built(["same"] * 3))
    assert "passes/simplify" in phases
    second, phases = compiled(built(["x", "grown", "flipped"]))
    assert "passes" not in phases and second.kernels == first.kernels
    assert str(first.thunks[0].origins[-1]) == "negate same at same.py:3"
    assert str(second.thunks[0].origins[-1]) == "negate flipped at flipped.py:3"
    x = np.linspace(0, 1, 37, dtype=np.float32)
    np.testing.assert_allclose(hlocc.Executable([second])(x)[0], -np.exp(x), rtol=1e-6)


def test_a_stage_runs_once_and_only_when_wanted():
    compilation = driver.Compilation(built("abc"), CPU, Options())
    with timings.recording() as early:
        [step] = compilation.plan.steps
    with timings.recording() as late:
        [thunk] = compilation.program.thunks
    assert "plan/fuse" in early and list(late) == ["thunks", "kernels"]
    assert [origin.instruction for origin in thunk.origins] == step.origins


def test_running_a_saved_program_imports_no_compiler():
    script = """
import sys, hlocc
assert "numpy" not in sys.modules
import numpy as np
hlocc.load(sys.argv[1])(np.int32(1), np.ones(2048, np.float32), device=sys.argv[2])
print(*{name.split(".")[1] for name in sys.modules if name.startswith("hlocc.")})
"""
    command = [sys.executable, "-c", script, STORED / "v1.hlx", "emulator"]
    imported = set(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())
    compiler = {"frontend", "passes", "fusion", "plan", "kernels", "schedule", "dsl", "loops", "driver"}
    assert "runtime" in imported and not imported & compiler


def test_a_compile_leaves_no_instruction_to_the_cycle_collector():
    """Scanning a model's graph would add a sixth to its compile time."""
    text = """
        HloModule m
        sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
        max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
        ENTRY e {
          q = f32[256,32] parameter(0)
          zero = f32[] constant(0)
          lowest = f32[] constant(-inf)
          s = f32[256,256] dot(q, q), lhs_contracting_dims={1}, rhs_contracting_dims={1}
          m = f32[256] reduce(s, lowest), dimensions={1}, to_apply=max
          ms = f32[256,256] broadcast(m), dimensions={0}
          shifted = f32[256,256] subtract(s, ms)
          w = f32[256,256] exponential(shifted)
          t = f32[256] reduce(w, zero), dimensions={1}, to_apply=sum
          ts = f32[256,256] broadcast(t), dimensions={0}
          p = f32[256,256] divide(w, ts)
          o = f32[256,32] dot(p, q), lhs_contracting_dims={1}, rhs_contracting_dims={0}
          u = f32[256,32] tanh(o)
          ROOT r = f32[256] reduce(u, zero), dimensions={1}, to_apply=sum
        }
    """
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        program = driver.compile_source(text, CPU, Options())
        gc.collect()
        left = [x for x in gc.garbage if isinstance(x, Instruction)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert any("attention" in kernel.name for kernel in program.kernels) and not left
