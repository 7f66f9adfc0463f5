"""`custom_partitioning` and `inspect_array_sharding`, which run the user's Python during partitioning."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import custom_partitioning, debugging, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jaxlib.mlir import ir

from hlocc import driver, frontend
from hlocc.errors import UsageError
from hlocc.ir import Instruction, Module, Shape, build, ops
from hlocc.ir.sharding import Tiling
from hlocc.passes.spmd import CustomPartitioner, Partitioned, partition
from hlocc.pjrt.placement import from_xla, to_xla

_INSPECT, _CUSTOM = "InspectSharding", "CustomSPMDPartitioning"
_numbers = itertools.count()
_inspectors: weakref.WeakValueDictionary[str, Callable[[xla_client.HloSharding], None]]
_inspectors = weakref.WeakValueDictionary()


def calls_python(text: str) -> bool:
    return any(f"@{target}(" in text for target in _PARTITIONERS)


def read_partitioned(text: str, propagates_to: tuple[bool, bool]) -> Module:
    return partition(
        driver.read_module(
            frontend.load_source(text), _PARTITIONERS, partition=True, propagates_to=propagates_to
        ),
        _PARTITIONERS,
    )


def lower_inspection(
    ctx: Any, value: Any, *, callback: Callable[[jax.sharding.Sharding], None]
) -> Sequence[Any]:
    context = ctx.module_context.axis_context
    mesh = getattr(context, "mesh", None)
    devices = context.device_assignment if mesh is None else tuple(mesh.devices.flat)
    if len(devices) == 1:
        return debugging._inspect_sharding_lowering_rule(ctx, value, callback=callback)
    if mesh is None and (abstract := context.abstract_mesh) is not None:
        mesh = jax.sharding.Mesh(np.reshape(devices, abstract.axis_sizes), abstract.axis_names)

    def inspector(sharding: xla_client.HloSharding) -> None:
        if mesh is None or mesh.empty:
            callback(sharding_impls.GSPMDSharding(devices, sharding))
        else:
            callback(jax.NamedSharding(mesh, sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]))

    _inspectors[key := str(next(_numbers))] = inspector
    ctx.module_context.add_keepalive(inspector)
    mlir.custom_call(_INSPECT, result_types=[], operands=[value], backend_config=key, has_side_effect=True)
    return []


def _hlo_sharding(tiling: Tiling) -> xla_client.HloSharding:
    return xla_client.HloSharding.from_proto(to_xla(tiling))


def _xla_shape(shape: Shape) -> xla_client.Shape:
    if shape.is_tuple:
        return xla_client.Shape.tuple_shape(list(map(_xla_shape, shape.elements)))
    return xla_client.Shape.array_shape(shape.dtype.numpy, shape.dims)


def _inspect(inst: Instruction, operands: Sequence[Tiling], results: Sequence[Tiling]) -> Partitioned:
    if (inspector := _inspectors.get(inst.op_as(ops.CustomCall).backend_config)) is None:
        raise UsageError("the program inspects a sharding for the process that lowered it")
    sharding = _hlo_sharding(operands[0])
    inspector(sharding)
    nothing = build.trace(
        "inspect", [Shape(inst.operands[0].dtype, operands[0].block_shape)], lambda _: build.pack([])
    )
    return Partitioned(nothing, [from_xla(sharding)], [])


def _custom(inst: Instruction, operands: Sequence[Tiling], results: Sequence[Tiling]) -> Partitioned:
    key, shape = inst.op_as(ops.CustomCall).backend_config.encode(), _xla_shape(inst.shape)
    if key not in custom_partitioning._sharding_callbacks:
        raise UsageError("the program has a custom_partitioning of the process that lowered it")
    bytecode, wanted, produced = custom_partitioning._custom_partitioning_partition(
        [_xla_shape(x.shape) for x in inst.operands],
        list(map(_hlo_sharding, operands)),
        shape,
        custom_partitioning._pack_result_sharding(shape, list(map(_hlo_sharding, results))),
        key,
    )
    with mlir.make_ir_context():
        text = str(ir.Module.parse(bytecode))
    produced = produced.tuple_elements() if inst.shape.is_tuple else [produced]
    part = partition(driver.read_module(frontend.load_source(text))).entry
    return Partitioned(part, list(map(from_xla, wanted)), list(map(from_xla, produced)))


_PARTITIONERS: dict[str, CustomPartitioner] = {_INSPECT: _inspect, _CUSTOM: _custom}
