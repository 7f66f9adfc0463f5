"""SPMD partitioning: turns a module on whole arrays, with shardings, into the program of one device.

| Step | Module | Does |
| --- | --- | --- |
| 1 | `grid` | Writes every sharding in terms of one grid of devices |
| 2 | `propagate` | Gives each value a layout, by the factor rule of each op (`rules`) |
| 3 | `choose` | Decides how each op is split, by the bytes that would move |
| 4 | `lower` | Brings the operands into that form (`reshard`, `halo`), and applies the op to blocks (`local_ops`) |
"""

from collections.abc import Mapping

from hlocc.frontend.donations import pair_donors
from hlocc.ir import Computation, Module
from hlocc.passes.cleanup import dce
from hlocc.passes.inline import inline
from hlocc.passes.spmd.grid import Grid
from hlocc.passes.spmd.lower import CustomPartitioner, Lowering, Partitioned
from hlocc.passes.spmd.propagate import propagate

__all__ = ["CustomPartitioner", "Partitioned", "partition"]


def partition(source: Module, custom: Mapping[str, CustomPartitioner] = {}) -> Module:
    """Returns one device's program. `custom` gives, by target, the custom calls that partition themselves."""
    if source.shardings is None:
        return source
    module = Module(source.name, source.entry, replicas=source.replicas, partitions=source.partitions)
    inline(module)
    dce(module)
    grid = Grid.of(module, source.shardings)
    lowering = Lowering(grid, propagate(module, source.shardings, grid), module.replicas, custom)
    module.entry, module.tilings = lowering.entry(module.entry, source.shardings)
    module.reasons = lowering.reasons
    module.donations = _donations(module.entry, source.donations)
    dce(module)
    return module


def _donations(entry: Computation, pairs: dict[int, int]) -> dict[int, int]:
    """Finds another result for a donor whose own is split in another way."""
    kept = {
        p: r for p, r in pairs.items() if entry.parameters[p].shape.nbytes == entry.results[r].shape.nbytes
    }
    return pair_donors(entry, kept, list(pairs))
