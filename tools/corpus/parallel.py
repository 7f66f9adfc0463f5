"""Programs for several devices, such as the grids that `interpreter.run_parallel` runs in StableHLO's tests."""

import json
from itertools import islice

import numpy as np

from hlocc.frontend import parse
from hlocc.ir import Computation, Module, build, ops
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import through_tuple
from hlocc.runtime import collectives, devices
from hlocc.runtime.loaded import LoadedProgram


def resolve_grids(module, case, setup):
    """Runs each grid of the inlined module, and puts its results in its place.

    Returns False if the grids were only compiled: they need a device each, and only the CPU has any number.
    """
    ran = True

    def results_of(inst):
        nonlocal ran
        if not isinstance(inst.op, ops.CustomCall) or inst.op.target != "interpreter.run_parallel":
            return through_tuple(inst)
        grid = json.loads(inst.op.backend_config)["programs"]
        built = {name: _build(name, grid, case, setup) for row in grid for name in row}
        if setup.compile_only or not setup.target.startswith("cpu"):
            ran = False
            return build.pack_like(inst, [build.full(shape, 0) for shape in inst.shape.leaves()])
        source = Module("operands", Computation.of("operands", [], build.pack(inst.operands)))
        results = run_together(
            [built[name] for row in grid for name in row], setup.run(setup.compile(source), [])
        )
        return build.pack_like(inst, [build.constant(np.array(result)) for result in results])

    rewrite(module.entry, results_of)
    return ran


def _build(name, grid, case, setup):
    module = parse(case.text(), case.name, entry=name)
    module.replicas, module.partitions = len(grid), len(grid[0])
    return setup.build(module)


def run_together(programs, operands):
    """Each program on a CPU device of its own. Operands and results are flat, over all programs."""
    supply, team = iter(operands), collectives.local_team(len(programs))
    arguments = [list(islice(supply, len(program.parameters))) for program in programs]
    loaded = [LoadedProgram(p, devices.host_device(m.rank), member=m) for p, m in zip(programs, team)]
    results = collectives.run_together(team, lambda rank: loaded[rank](arguments[rank]))
    return [np.asarray(result) for own in results for result in own]
