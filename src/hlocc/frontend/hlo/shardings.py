"""The shardings in HLO text: `sharding={...}`, or Shardy's own among the frontend attributes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from hlocc.frontend.annotations import ANNOTATIONS, Annotations
from hlocc.frontend.cursor import STRING
from hlocc.frontend.hlo.syntax import unquoted
from hlocc.frontend.hlo.values import Written
from hlocc.frontend.sharding import parse_hlo_shardings, parse_named_meshes
from hlocc.ir import Instruction, Module, ops
from hlocc.ir.sharding import Sharding, Signature

_FRONTEND_ATTRIBUTE = re.compile(rf"(xla\.sdy\.\w+)\s*=\s*({STRING})")
# XLA ends the entry's name so when it partitions. Parameters then keep their shardings, but have the blocks' shapes.
_PARTITIONED_ENTRY = re.compile(r"^\s*ENTRY\s+\S*_spmd\b", re.MULTILINE)


def _frontend_attributes(attrs: Mapping[str, str]) -> dict[str, str]:
    found = _FRONTEND_ATTRIBUTE.findall(attrs.get("frontend_attributes", ""))
    return {key: unquoted(text) for key, text in found}


class HloShardings:
    def __init__(self, text: str, header: Mapping[str, str], partition: bool) -> None:
        self._header = header
        self._is_ignored = header.get("is_scheduled") == "true" or (
            header.get("num_partitions", "1") == "1" and not partition
        )
        self._is_ignored = self._is_ignored or bool(_PARTITIONED_ENTRY.search(text))
        self._annotations = Annotations(partition and not self._is_ignored)
        meshes = header.get("frontend_attributes", "")
        self._annotations.meshes = parse_named_meshes(
            _frontend_attributes(header).get("xla.sdy.meshes", meshes)
        )
        self._stated: dict[Instruction, tuple[Sharding | None, ...]] = {}

    def annotation(self, written: Written) -> Instruction | None:
        """Reads a custom call that only says where a value lives."""
        attrs = written.attrs
        target = unquoted(attrs["custom_call_target"]) if written.opcode == "custom-call" else ""
        if target not in ANNOTATIONS:
            return None
        found = attrs | _frontend_attributes(attrs)
        return self._annotations.custom_call(target, written.operands, written.result.shape, found)

    def record(self, inst: Instruction, opcode: str, attrs: Mapping[str, str]) -> Instruction:
        """Notes what an instruction's attributes say, and returns the value for its users."""
        if isinstance(inst.op, ops.ShardingAnnotation):
            self._annotations.keep(inst.op)
            return inst
        if self._is_ignored or not ("sharding" in attrs or "frontend_attributes" in attrs):
            return inst
        shardy, annotations = _frontend_attributes(attrs), self._annotations
        if annotations.partition and isinstance(inst.op, ops.CustomCall):
            inst.op = replace(inst.op, sharding_rule=shardy.get("xla.sdy.sharding_rule", ""))
        if inst.shape.is_tuple:
            stated = parse_hlo_shardings(attrs.get("sharding", ""))
        else:
            stated = (annotations.first(shardy.get("xla.sdy.sharding", ""), attrs.get("sharding", "")),)
            # Beside Shardy's attributes, HLO's are a lossy copy, and may say "replicated" for "not known".
            if opcode != "parameter" and ("xla.sdy.sharding" in shardy or not annotations.meshes):
                inst = annotations.constrained(inst, stated[0])
        self._stated.setdefault(inst, stated)
        return inst

    def attach(self, module: Module) -> None:
        entry = module.entry
        parameters = [sharding for parameter in entry.parameters for sharding in self._of(parameter)]
        results = self._of(entry.root)
        if entry.root.opcode == "tuple" and not any(results):
            results = [sharding for x in entry.root.operands for sharding in self._of(x)]
        signature = Signature(
            tuple(
                stated if stated or is_free else Sharding()
                for stated, is_free in zip(parameters, self._freedom("parameters", len(parameters)))
            ),
            tuple(
                None if is_free else stated or Sharding()
                for stated, is_free in zip(results, self._freedom("output", len(results)))
            ),
        )
        self._annotations.attach(module, signature)

    def _of(self, inst: Instruction) -> list[Sharding | None]:
        """Returns a sharding for each array in a value. A lone one holds for all."""
        stated, count = self._stated.get(inst, ()), len(inst.shape.leaves())
        if isinstance(inst.op, ops.ShardingConstraint):
            return [inst.op.sharding]
        return list(stated) if len(stated) == count else [stated[0] if len(stated) == 1 else None] * count

    def _freedom(self, side: str, count: int) -> list[bool]:
        """Returns which parameters or results the header leaves to propagation."""
        words = re.findall("true|false", self._header.get(f"allow_spmd_sharding_propagation_to_{side}", ""))
        return [word == "true" for word in words] if len(words) == count else [words == ["true"]] * count
