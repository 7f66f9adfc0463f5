"""Compiled random programs agree exactly with the interpreter. A failure is shrunk and printed as HLO.

`python tests/test_random_programs.py TARGET FIRST LAST` tries any range of seeds, on all cores.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
from random_programs import Case, random_case
from support import device_of

import hlocc
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir import Computation, Module, build
from hlocc.ir.printer import print_module
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

TARGETS = os.environ.get("HLOCC_TEST_TARGETS", "").split() or ["cpu", "gfx942", "gfx1100"]


def fault(case, target, **options):
    """What is wrong with the compiled program, or None."""
    expected, arguments = interpret(*case), [x.copy() for x in case.arguments]
    try:
        executable = hlocc.compile(print_module(case.module), target, **options)
        results = executable(*arguments, device=device_of(target))
        results = [np.asarray(x) for x in results]
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if len(wrong := np.argwhere(np.atleast_1d(ours != theirs))):
            ours, theirs = (np.atleast_1d(x)[tuple(wrong[0])] for x in (ours, theirs))
            return f"Wrong: result {number} in {len(wrong)} places, first {ours} for {theirs} at {wrong[0]}"
    if not all(map(np.array_equal, arguments, case.arguments)):
        return "Wrong: an argument in host memory was changed"
    return None


def rebuilt(case, results, cut=None):
    """The case with other results, and with the value `cut` given as an argument."""
    entry = case.module.entry
    given = dict(zip(entry.parameters, case.arguments))
    if cut:
        [given[cut]] = interpret(Module("cut", Computation.of("main", entry.parameters, cut)), case.arguments)
    live = set(results)
    for inst in reversed(entry.instructions):
        if inst in live and inst not in given:
            live.update(inst.operands)
    given = {inst: value for inst, value in given.items() if inst in live}
    copies = {inst: build.parameter(number, inst.shape) for number, inst in enumerate(given)}
    for inst in entry.instructions:
        if inst in live and inst not in copies:
            copies[inst] = inst.with_operands([copies[x] for x in inst.operands])
    main = Computation.of("main", [copies[inst] for inst in given], build.pack([copies[x] for x in results]))
    pairs = [(entry.parameters[p], entry.results[r]) for p, r in case.module.donations.items()]
    takers = {results.index(r): list(given).index(p) for p, r in pairs if p in given and r in results}
    return Case(Module("shrunk", main, {p: r for r, p in takers.items()}), list(given.values()))


def simpler_cases(case):
    entry = case.module.entry
    results = list(entry.results)
    for number in range(len(results)) if len(results) > 1 else ():
        yield rebuilt(case, results[:number] + results[number + 1 :])
    inner = [inst for inst in entry.instructions if inst.operands and not inst.shape.is_tuple]
    for inst in reversed(inner):
        yield rebuilt(case, results, cut=inst)
    for number, result in enumerate(results):
        if operands := [x for x in result.operands if x in inner]:
            yield rebuilt(case, results[:number] + operands + results[number + 1 :])


def report(seed, target, shrinks=True):
    case, options = random_case(seed), {"deterministic": seed % 7 == 0, "libraries": seed % 2 == 0}
    options["libraries"] &= not target.startswith("gfx")  # the emulator has none
    found = fault(case, target, **options)
    while found and shrinks:
        trials = ((simpler, fault(simpler, target, **options)) for simpler in simpler_cases(case))
        kind = found.partition(":")[0]
        step = next((trial for trial in trials if trial[1] and trial[1].startswith(kind)), None)
        if step is None:
            break
        case, found = step
    return found and f"seed {seed} on {target} with {options}: {found}\n{print_module(case.module)}"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 1000, 20))]
)
def test_compiled_code_agrees_with_the_interpreter(first, target):
    offset = 1000 * TARGETS.index(target)
    for seed in range(offset + first, offset + first + 20):
        failure = report(seed, target)
        assert not failure, failure


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(100, 5000, 100))]
)
def test_the_passes_keep_the_meaning(first):
    """Without code generation this is ten times quicker, so it covers many more programs."""
    for seed in range(100_000 + first, 100_100 + first):
        module, arguments = random_case(seed)
        expected = interpret(module, arguments)
        target = parse_target(("cpu", "gfx942", "cpu", "sm_90")[seed % 4])
        context = Context(target, Options(deterministic=seed % 3 == 0, libraries=seed % 5 < 2))
        for ours, theirs in zip(interpret(optimize(module, context), arguments), expected, strict=True):
            assert np.array_equal(ours, theirs), f"seed {seed}"


@pytest.mark.parametrize("target", TARGETS)
def test_a_guarded_load_whose_mask_is_partly_constant(target):
    """On AVX2, LLVM made an unmasked load of the half of such a mask that was all false."""
    module = parse("""
        add {
          a = s64[] parameter(0)
          b = s64[] parameter(1)
          ROOT c = s64[] add(a, b)
        }
        ENTRY main {
          x = s64[24,3,3] parameter(0)
          zero = s64[] constant(0)
          ROOT r = s64[23,3,3] reduce-window(x, zero),
            window={size=2x3x1 pad=0_1x2_0x0_0 rhs_dilate=2x1x1}, to_apply=add
        }""")
    assert fault(Case(module, [np.arange(216).reshape(24, 3, 3)]), target) is None


if __name__ == "__main__":
    target, seeds = sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3]))
    os.environ.update(HLOCC_VERIFY_PASSES="1", HLOCC_WORKERS="1", OPENBLAS_NUM_THREADS="1")
    failures = 0
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        for failure in filter(None, pool.map(partial(report, target=target), seeds)):
            failures += 1
            print(failure, flush=True)
    print(f"{failures} of {len(seeds)} programs failed on {target}")
    sys.exit(failures > 0)
