"""The steps that the runtime itself serves: host callbacks and collectives."""

import json
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import Instruction
from hlocc.ir.match import combiner_opcode
from hlocc.passes.callbacks import CALLBACK
from hlocc.passes.collectives import COLLECTIVES
from hlocc.passes.context import Context
from hlocc.plan.steps import LibraryCall, Step, StepMaker, Tensor


def _custom_call(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    if inst.attrs["target"] != CALLBACK:
        raise UnsupportedError(f"{inst.location}: the custom call {inst.attrs['target']} is not supported")
    call = LibraryCall("callback", json.loads(inst.attrs["backend_config"]))
    return [Step(call, operands, results, [inst], has_side_effect=inst.has_side_effect())]


def _collective(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    """Each has a side effect, which keeps them in one order on all devices."""
    attrs = inst.attrs
    config: dict[str, Any] = {
        "op": inst.opcode,
        "groups": attrs.get("replica_groups") or attrs.get("source_target_pairs", ()),
        "ids": _meaning_of_ids(inst),
        "operand_bytes": inst.operands[0].shape.nbytes,
        "result_bytes": inst.shape.nbytes,
    }
    if inst.opcode == "all-to-all":
        config |= {"rows": inst.dims[0], "members": attrs.get("members")}
    if inst.opcode != "all-reduce":
        return [Step(LibraryCall("collective", config), operands, results, [inst], has_side_effect=True)]
    # In place, so that no freed operand is reused, and so waited for, while the reduction still runs.
    config |= {"dtype": inst.dtype.name, "combiner": combiner_opcode(attrs["to_apply"])}
    call = LibraryCall("collective", config)
    return [Step(call, [], results, [inst], {results[0]: operands[0]}, has_side_effect=True)]


def _meaning_of_ids(inst: Instruction) -> str:
    if inst.attrs["channel_id"] is None:
        return "replicas"
    if inst.attrs.get("use_global_device_ids"):
        return "devices"
    spans_partitions = (inst.attrs.get("groups_as") or inst.opcode) in ("all-reduce", "all-gather")
    return "replicas of all partitions" if spans_partitions else "partitions"


def _device_id(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    return [Step(LibraryCall("collective", {"op": inst.opcode}), [], results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {
    "custom-call": _custom_call,
    **dict.fromkeys(COLLECTIVES, _collective),
    **dict.fromkeys(("replica-id", "partition-id"), _device_id),
}
