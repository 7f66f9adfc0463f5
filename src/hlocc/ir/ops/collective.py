"""Ops that exchange data among devices. One of several operands returns a tuple."""

from dataclasses import KW_ONLY

from hlocc.ir import dtypes
from hlocc.ir.graph import Computation
from hlocc.ir.ops.base import ONE_OR_MORE, Combining, Effectful, Op, Shapes, abstract, define
from hlocc.ir.ops.rules import combined_types, one_or_tuple, require, require_axes
from hlocc.ir.shape import Shape
from hlocc.ir.sharding import Groups


class DeviceId(Op):
    is_core = True

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(dtypes.U32)


@define("replica-id", 0)
class ReplicaId(DeviceId):
    """This device's number among the replicas."""


@define("partition-id", 0)
class PartitionId(DeviceId):
    """This device's number among the partitions."""


@abstract
class Collective(Effectful):
    _: KW_ONLY
    is_collective = True
    has_side_effect: bool = True
    channel_id: int | None = None


@define("collective-permute", ONE_OR_MORE, core=True)
class CollectivePermute(Collective):
    source_target_pairs: Groups

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        pairs = self.source_target_pairs
        require(
            all(len(pair) == 2 and min(pair) >= 0 for pair in pairs)
            and all(len(set(side)) == len(pairs) for side in zip(*pairs)),
            "each source and each target may occur in one pair",
        )
        return one_or_tuple(operands)


@abstract
class GroupCollective(Collective):
    _: KW_ONLY
    replica_groups: Groups = ()
    use_global_device_ids: bool = False

    def group_size(self) -> int | None:
        """Checks the groups, and returns their size. It is None if they span all replicas or all partitions."""
        members = [member for group in self.replica_groups for member in group]
        require(
            len(set(members)) == len(members) and all(member >= 0 for member in members),
            "replica_groups must hold distinct ids",
        )
        if not members or (self.channel_id is not None and not self.use_global_device_ids):
            return None
        return len(self.replica_groups[0])

    def _regrouped(self, operands: Shapes, declared: Shape, axis: int, grows: bool) -> list[Shape]:
        """Returns the operands' shapes, each larger or smaller along `axis` by the size of the group."""
        members, results = self.group_size(), declared.leaves()
        require(len(results) == len(operands), "expected one result for each operand")
        for x, result in zip(operands, results):
            require_axes([axis], min(x.rank, result.rank), "dimension")
            part, whole = (x.dims[axis], result.dims[axis]) if grows else (result.dims[axis], x.dims[axis])
            fits = whole == part * (members or whole // max(part, 1))
            require(fits, f"{x} and {result} do not fit the size of the group")
        return [_resized(x, axis, result.dims[axis]) for x, result in zip(operands, results)]


def _resized(x: Shape, axis: int, size: int) -> Shape:
    return Shape(x.dtype, (*x.dims[:axis], size, *x.dims[axis + 1 :]))


def _combined(shapes: Shapes, combiner: Computation) -> Shape:
    """A lone operand may be summed in a wider type. Several share a combiner, whatever their types."""
    [dtype] = combined_types(combiner, 1)
    return Shape(dtype, shapes[0].dims) if len(shapes) == 1 else Shape.tuple_of(shapes)


@define("all-reduce", ONE_OR_MORE, core=True)
class AllReduce(GroupCollective, Combining):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        self.group_size()
        return _combined(operands, self.to_apply)


@define("reduce-scatter", ONE_OR_MORE, core=True)
class ReduceScatter(GroupCollective, Combining):
    dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return _combined(self._regrouped(operands, declared, self.dimension, grows=False), self.to_apply)


@define("all-gather", ONE_OR_MORE, core=True)
class AllGather(GroupCollective):
    dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return one_or_tuple(self._regrouped(operands, declared, self.dimension, grows=True))


@define("all-to-all", ONE_OR_MORE, core=True)
class AllToAll(GroupCollective):
    """Without dimensions, operand i goes whole to member i of the group."""

    split_dimension: int | None = None
    concat_dimension: int | None = None
    members: int | None = None  # the size that the group must have, once lowering has relied on one
    groups_as: str | None = None  # the op that it was lowered from, whose reading of a channel it keeps

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        split, concat, members = self.split_dimension, self.concat_dimension, self.group_size()
        if split is None or concat is None:
            require(split == concat, "expected both a split and a concat dimension")
            return Shape.tuple_of(operands)
        require(len(declared.leaves()) == len(operands), "expected one result for each operand")
        results = []
        for x, result in zip(operands, declared.leaves()):
            require_axes(list({split, concat}), min(x.rank, result.rank), "split and concat dimensions")
            count = members or max(x.dims[split] // max(result.dims[split], 1), 1)
            require(x.dims[split] % count == 0, f"{x} does not split into {count} parts")
            part = _resized(x, split, x.dims[split] // count)
            results.append(_resized(part, concat, part.dims[concat] * count))
        return one_or_tuple(results)


@define("collective-broadcast", ONE_OR_MORE, core=True)
class CollectiveBroadcast(GroupCollective):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        self.group_size()
        return one_or_tuple(operands)
