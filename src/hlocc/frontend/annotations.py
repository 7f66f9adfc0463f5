"""Records where a program says that its values live. Both syntaxes say it with the same custom calls."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend.sharding import integers, parse_hlo_shardings, parse_shardings
from hlocc.ir import Instruction, Module, Shape, build, ops
from hlocc.ir.sharding import Mesh, Sharding, Signature

ANNOTATIONS = frozenset(
    "Sharding SPMDFullToShardShape SPMDShardToFullShape LayoutConstraint annotate_device_placement "
    "MoveToHost MoveToDevice xla.sdy.FuncResultSharding xla.sdy.GlobalToLocalShape "
    "xla.sdy.LocalToGlobalShape xla.sdy.PropagationBarrier".split()
)
_UNSPECIFIED_DIMS = re.compile(r"unspecified_dims=\[([\d,\s]*)\]")
_WHOLE_ARRAYS = (
    "{name} is sharded over {count} devices, but will run on whole arrays; "
    "pass --partition (partition=True) for one device's part of it"
)


class Annotations:
    """The shardings of one module. Unless it is to be partitioned, only its manual computations are kept."""

    def __init__(self, partition: bool) -> None:
        self.partition = partition
        self.meshes: dict[str, Mesh] = {}
        self._devices = 1  # in the largest mesh that was kept
        self._splits = self._keeps_ops = False
        self._latest: dict[Instruction, Sharding] = {}

    def first(self, shardy: str, hlo: str = "") -> Sharding | None:
        """Returns the sharding that Shardy's text gives, or else HLO's."""
        return next(iter(parse_shardings(shardy, self.meshes) or parse_hlo_shardings(hlo)), None)

    def constrained(self, x: Instruction, sharding: Sharding | None) -> Instruction:
        if sharding is None:
            return x
        self._splits |= not sharding.is_replicated
        if self.partition and x.dims:
            x = self._make(ops.ShardingConstraint(sharding), x)
        self._latest[x] = sharding
        return x

    def across(
        self, edge: type[ops.ToLocal | ops.ToGlobal], values: Sequence[Instruction], text: str, axes: str
    ) -> list[Instruction]:
        """Returns the values on the other side of a manual computation's edge."""
        shardings = parse_shardings(text, self.meshes, axes)
        if len(shardings) != len(values):
            raise InvalidProgramError(f"expected {len(values)} shardings, found {len(shardings)}")
        return [
            self._make(edge(sharding), x) if sharding.manual and x.dtype.bits else x
            for x, sharding in zip(values, shardings)
        ]

    def custom_call(
        self, target: str, operands: Sequence[Instruction], shape: Shape, attrs: Mapping[str, str]
    ) -> Instruction:
        """Reads one of `ANNOTATIONS`. `attrs` has the frontend attributes, `sharding` and `backend_config`."""
        values = [leaf for x in operands for leaf in build.unpack(x)]
        stated = self.first(attrs.get("xla.sdy.sharding", ""), attrs.get("sharding", ""))
        manual_axes = attrs.get("xla.sdy.manual_axes", "")
        match target:
            case "xla.sdy.GlobalToLocalShape" if manual_axes:
                values = self.across(ops.ToLocal, values, attrs["xla.sdy.in_shardings"], manual_axes)
            case "xla.sdy.LocalToGlobalShape" if manual_axes:
                values = self.across(ops.ToGlobal, values, attrs["xla.sdy.out_shardings"], manual_axes)
            case "SPMDFullToShardShape":
                values = [self._all_manual(ops.ToLocal, x, self._latest.get(x)) for x in values]
            case "SPMDShardToFullShape":
                values = [self._all_manual(ops.ToGlobal, x, stated) for x in values]
            case "Sharding" | "xla.sdy.FuncResultSharding" if stated and len(values) == 1:
                if found := _UNSPECIFIED_DIMS.search(attrs.get("backend_config", "")):
                    rank = values[0].shape.rank
                    open_dims = tuple(dim for dim in integers(found[1]) if dim < rank)
                    stated = replace(stated, dims=stated.padded_dims(rank), open_dims=open_dims)
                values = [self.constrained(values[0], stated)]
        value = build.pack(values) if shape.is_tuple else values[0]
        if value.shape != shape:
            raise UnsupportedError(
                f"the shardings do not turn {value.shape} into {shape}; if GSPMD lowered a partly manual "
                "computation, lower it with Shardy (JAX's default), or dump it after XLA has partitioned it"
            )
        return value

    def _all_manual(
        self, edge: type[ops.ToLocal | ops.ToGlobal], x: Instruction, sharding: Sharding | None
    ) -> Instruction:
        mesh = sharding.mesh if sharding else Mesh()
        return self._make(edge(replace(sharding or Sharding(), manual=tuple(map(mesh.axis, mesh.names)))), x)

    def _make(self, op: ops.ShardingAnnotation, x: Instruction) -> Instruction:
        self.keep(op)
        return build.make(op, x)

    def keep(self, op: ops.ShardingAnnotation) -> None:
        """Notes that the module holds an op that only partitioning can remove."""
        self._devices = max(self._devices, op.sharding.mesh.size)
        self._keeps_ops = True

    def attach(self, module: Module, signature: Signature) -> None:
        """Completes the module, or warns that its shardings go unused."""
        stated = [sharding for side in signature for sharding in side if sharding]
        if self.partition:
            self._devices = max([self._devices, *(sharding.mesh.size for sharding in stated)])
        elif module.partitions > 1 and (self._splits or not all(s.is_replicated for s in stated)):
            warnings.warn(_WHOLE_ARRAYS.format(name=module.name, count=module.partitions), stacklevel=1)
        if module.partitions == 1:
            module.partitions = self._devices
        if self.partition and (module.partitions > 1 or self._keeps_ops):
            module.shardings = signature
        elif self._keeps_ops:
            module.shardings = Signature(*((Sharding(),) * len(side) for side in signature))
