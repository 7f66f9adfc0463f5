"""Runs an HLO file, which states no expected result, beside XLA:CPU on the same seeded inputs."""

import csv
import functools
import itertools
import math
import os
import re

import inputs
import numpy as np
from cases import COMPILED, INVALID, PASS, WRONG, Outcome
from parallel import run_together

from hlocc.api import Executable
from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend import parse
from hlocc.ir import ops
from hlocc.ir.dtypes import BY_NAME, BY_NUMPY
from hlocc.ir.printer import print_module
from hlocc.kernels import all_families
from hlocc.passes.inline import inline

_TOLERANCES = {"f64": 1e-9, "c128": 1e-9, "f32": 1e-4, "c64": 1e-4}
_HALF_TOLERANCE = 2e-2
_LOOSEST_BOUND = 0.9
_WIDER = {"bf16": "f32", "f16": "f32", "f32": "f64"}
_LARGEST_INPUT = 1 << 29  # bytes; larger programs are only compiled
_MOST_DEVICES = 8


def judge(case, setup):
    text = case.text() if setup.compile_only else inputs.fill_constants(case.text())
    read = functools.partial(parse, filename=case.name, fill_constants=setup.compile_only)
    try:
        module, refusal = read(text, custom_calls=frozenset(all_families().custom_calls)), None
    except (InvalidProgramError, UnsupportedError) as error:
        module, refusal = read(text, verify=False), error
    printed = print_module(module)
    if print_module(read(printed, verify=not refusal)) != printed:
        return Outcome(WRONG, "the printed module reads back as another")
    xla_runs = _runs_on_xla(case.path)
    if isinstance(refusal, InvalidProgramError) and not xla_runs:
        return Outcome(INVALID, str(refusal))
    if refusal:
        raise refusal
    program = setup.build(module)
    if setup.compile_only or not xla_runs or sum(x.nbytes for x in program.parameters) > _LARGEST_INPUT:
        return Outcome(COMPILED)
    if any(program.dynamic_axes):
        return Outcome(COMPILED, "JAX cannot pass XLA an array with a dynamic size, or read one")
    replicas = _replicas(module)
    if replicas > 1 and (replicas > _MOST_DEVICES or not setup.target.startswith("cpu")):
        return Outcome(COMPILED, "it is a program for several devices")
    reference = _compile_with_xla(text, replicas)
    inline(module)
    for draw in inputs.distributions(module):
        arrays = [x for replica in range(replicas) for x in inputs.arguments(module, draw, replica)]
        expected = reference(arrays)
        if finite := all(np.isfinite(_numbers(x)).all() for x in expected):
            break
    copies = [x.copy() for x in arrays]
    programs = [program] * replicas
    actual = run_together(programs, copies) if replicas > 1 else setup.run(Executable(programs), copies)
    compared = _not_random(module) * replicas
    if compared and not any(compared):
        return Outcome(COMPILED, "it ran, but random values are each compiler's own")
    outcome = _compare(actual, expected, compared)
    if outcome.status == WRONG and _can_widen(text, module):
        wide = re.sub(r"\b(bf16|f16|f32)(?=\[)", lambda match: _WIDER[match[0]], text)
        exact = _compile_with_xla(wide, replicas)([_widened(x) for x in arrays])
        outcome = _compare(actual, expected, compared, exact)
    return (
        outcome if finite else outcome._replace(detail=f"{outcome.detail}; the reference is not all finite")
    )


def _can_widen(text, module):
    """Not if a custom call or a bitcast depends on the width of a float."""
    casts = (x for each in module.computations() for x in each.instructions if x.opcode == "bitcast-convert")
    types = {value.dtype.name for cast in casts for value in (cast, *cast.operands)}
    return "custom_call_target=" not in text and types.isdisjoint(_WIDER)


def _replicas(module):
    """How many devices the collectives need, since few files say."""
    count = 1
    for inst in (inst for each in module.computations() for inst in each.instructions):
        if isinstance(inst.op, ops.GroupCollective):
            count = max([count, *(max(group) + 1 for group in inst.op.replica_groups)])
        if inst.opcode == "all-gather":
            count = max(count, inst.shape.leaves()[0].size // inst.operands[0].shape.size)
    return count


def _not_random(module):
    """For each result of an inlined module, whether it is free of `rng` and its kin."""
    instructions = [inst for each in module.computations() for inst in each.instructions]
    random = {
        x
        for x in instructions
        if x.opcode == "rng" or (isinstance(x.op, ops.CustomCall) and x.op.target == "GetRngSeed")
    }
    if random:  # how far those advance the state is each compiler's choice
        random.update(x for x in instructions if x.opcode == "rng-get-and-update-state")
    for inst in instructions:
        if not random.isdisjoint([*inst.operands, *(x for f in inst.called() for x in f.instructions)]):
            random.add(inst)
    return [result not in random for result in module.entry.results]


@functools.cache
def _manifest(folder):
    path = folder / "manifest.tsv"
    rows = csv.DictReader(path.read_text().splitlines(), delimiter="\t") if path.exists() else ()
    return {row["name"]: row for row in rows}


def _runs_on_xla(path):
    row = _manifest(path.parent).get(path.name, {})
    return "ok" in (row.get("xla_cpu", "ok"), row.get("xla_cpu_unfused"))


def _widened(array):
    name = BY_NUMPY[array.dtype].name
    return array.astype(BY_NAME[_WIDER.get(name, name)].numpy)


def _compile_with_xla(text, replicas):
    """A function from the flat arguments of all replicas to their flat results."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(_MOST_DEVICES))
    import jax
    from jax._src.lib import _jax
    from jaxlib import _hlo

    jax.config.update("jax_enable_x64", True)
    # XLA:CPU takes few fusions that it did not make itself, and a fusion means what a call does.
    text = re.sub(r"\bfusion\(", "call(", text)
    text = text.replace("must-alias", "may-alias")
    text = re.sub(r",\s*kind=k\w+", "", text)
    text = re.sub(r"(?m)^(?!.*async).*$", lambda line: line[0].replace("calls=", "to_apply="), text)
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    devices, options = jax.devices("cpu")[:replicas], _jax.CompileOptions()
    options.num_replicas = replicas
    program = devices[0].client.compile_and_load(_jax.mlir.hlo_to_stablehlo(proto), devices, options)
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "replica"), jax.P())

    def run(arrays):
        count = len(arrays) // replicas
        arguments = [
            jax.make_array_from_single_device_arrays(
                x.shape, sharding, jax.device_put(arrays[n::count], devices)
            )
            for n, x in enumerate(arrays[:count])
        ]
        results = program.execute_sharded(arguments).disassemble_into_single_device_arrays()
        return [np.asarray(shards[replica]) for replica in range(replicas) for shards in results]

    return run


def _numbers(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _error(actual, expected):
    """Relative L2, or infinity unless the two agree on what is not finite."""
    x, y = _numbers(actual), _numbers(expected)
    finite = np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True) or not np.isfinite(x[finite]).all():
        return math.inf
    scale = np.abs(y[finite]).max(initial=0) or 1
    difference, size = (np.linalg.norm(z / scale) for z in (x[finite] - y[finite], y[finite]))
    return difference / size if size else math.inf if difference else 0.0


def _compare(actual, expected, compared, exact=None):
    """With `exact`, XLA's results in wider types, twice XLA's own error is allowed too."""
    if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
        return Outcome(WRONG, "the results differ in shape or type")
    worst = 0.0
    for n, (ours, theirs) in itertools.compress(enumerate(zip(actual, expected)), compared):
        dtype = BY_NUMPY[ours.dtype]
        if not (dtype.is_float or dtype.is_complex):
            if not np.array_equal(ours, theirs):
                return Outcome(WRONG, f"result {n}: {np.sum(ours != theirs)} of {ours.size} differ")
            continue
        error, bound = _error(ours, theirs), _TOLERANCES.get(dtype.name, _HALF_TOLERANCE)
        if error > bound and exact:
            error, own = (_error(x, exact[n]) for x in (ours, theirs))
            bound = min(max(bound, 2 * own if math.isfinite(own) else 0), _LOOSEST_BOUND)
        if error > bound:
            return Outcome(WRONG, f"result {n} ({dtype}): error {error:.2g}, bound {bound:.2g}")
        worst = max(worst, error)
    return Outcome(PASS, f"error {worst:.2g}")
