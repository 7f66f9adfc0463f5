"""The steps that need no kernel: host callbacks, FFI handlers, collectives and slots."""

import json

from hlocc.errors import UnsupportedError
from hlocc.ir import Instruction, ops
from hlocc.ir.match import combiner_opcode
from hlocc.passes.callbacks import CALLBACK
from hlocc.passes.collectives import COLLECTIVES
from hlocc.passes.ffi import DESCRIBED_FFI_CALL
from hlocc.plan.builder import Lowering, StepBuilder
from hlocc.plan.steps import Slot, Step, Tensor


def _lower_custom_call(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(ops.CustomCall)
    if op.target == DESCRIBED_FFI_CALL:
        return _lower_ffi_call(inst, operands, b)
    if op.target != CALLBACK:
        raise UnsupportedError(f"{inst.location}: the custom call {op.target} is not supported")
    step = b.call("callback", json.loads(op.backend_config), operands, b.results)
    step.has_side_effect = inst.has_side_effect()
    return b.results


def _lower_ffi_call(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    """An aliased operand is its result's base. `places` finds each array of the handler among the step's."""
    config = json.loads(inst.op_as(ops.CustomCall).backend_config)
    aliases = dict(config.pop("aliases"))
    read = [number for number in range(len(operands)) if number not in aliases]
    results = range(len(read), len(read) + len(b.results))
    places = [results[aliases[n]] if n in aliases else read.index(n) for n in range(len(operands))]
    step = b.call("ffi", config | {"places": [*places, *results]}, [operands[n] for n in read], b.results)
    step.bases = {b.results[result]: operands[operand] for operand, result in aliases.items()}
    step.has_side_effect = inst.has_side_effect()
    return b.results


def _lower_collective(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(ops.Collective)
    is_permute = isinstance(op, ops.CollectivePermute)
    config: dict[str, object] = {
        "op": inst.opcode,
        "groups": inst.op_as(ops.CollectivePermute).source_target_pairs
        if is_permute
        else inst.op_as(ops.GroupCollective).replica_groups,
        "ids": _meaning_of_ids(op),
        "operand_bytes": inst.operands[0].shape.nbytes,
        "result_bytes": inst.shape.nbytes,
    }
    if isinstance(op, ops.AllToAll):
        config |= {"rows": inst.dims[0], "members": op.members}
    if isinstance(op, ops.Combining):
        config |= {"dtype": inst.dtype.name, "combiner": combiner_opcode(op.to_apply)}
    if isinstance(op, ops.AllReduce):
        # In place, so that no freed operand is reused, and so waited for, while the reduction still runs.
        step = b.call("collective", config, [], b.results)
        step.bases = {b.results[0]: operands[0]}
    else:
        step = b.call("collective", config, operands, b.results)
    step.has_side_effect = True  # which keeps the collectives in one order on all devices
    return b.results


def _meaning_of_ids(op: ops.Collective) -> str:
    if op.channel_id is None:
        return "replicas"
    if isinstance(op, ops.GroupCollective) and op.use_global_device_ids:
        return "devices"
    opcode = op.groups_as if isinstance(op, ops.AllToAll) else op.opcode
    spans_replicas = opcode in ("all-reduce", "all-gather", "reduce-scatter")
    return "replicas of all partitions" if spans_replicas else "partitions"


def _lower_device_id(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    return b.call("collective", {"op": inst.opcode}, [], b.results).writes


def _lower_slot(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op, [result] = inst.op_as(ops.Slot), b.results
    step = Step(Slot(op.first, op.stride), operands[:1], [result], [inst])
    if isinstance(op, ops.WriteSlot):
        step.reads, step.bases = [operands[1]], {result: operands[0]}
    b.steps.append(step)
    return b.results


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("read-slot", "write-slot"), _lower_slot),
    "custom-call": _lower_custom_call,
    **dict.fromkeys(COLLECTIVES, _lower_collective),
    **dict.fromkeys(("replica-id", "partition-id"), _lower_device_id),
}
