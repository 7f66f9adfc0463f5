"""The shardings in StableHLO: Shardy's ops and attributes, or GSPMD's `mhlo.sharding`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hlocc.frontend.annotations import Annotations
from hlocc.frontend.sharding import checked_axis, checked_mesh, parse_mesh
from hlocc.frontend.stablehlo.operations import custom_call_target, result_shape
from hlocc.frontend.stablehlo.syntax import Operation
from hlocc.ir import Computation, Instruction, Shape
from hlocc.ir.sharding import Axis, Groups, Mesh, Sharding, Signature

CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")


def constraint(annotations: Annotations, op: Operation, x: Instruction) -> Instruction:
    if not annotations.partition:
        return x
    return annotations.constrained(x, annotations.first(op.bare[0] if op.bare else op.attrs["sharding"]))


def annotation(annotations: Annotations, op: Operation, operands: Sequence[Instruction]) -> Instruction:
    """Reads a custom call that only says where a value lives."""
    attrs = {
        "sharding": op.attrs.get("mhlo.sharding", ""),
        "backend_config": op.attrs.get("backend_config", ""),
    }
    attrs |= op.attrs.get("mhlo.frontend_attributes", {})
    return annotations.custom_call(custom_call_target(op), operands, result_shape(op), attrs)


def _shardy_text(attrs: Mapping[str, Any]) -> str:
    return attrs.get("sdy.sharding") or attrs.get("mhlo.frontend_attributes", {}).get("xla.sdy.sharding", "")


def signature(
    annotations: Annotations, main: Operation, entry: Computation, propagates_to: tuple[bool, bool]
) -> Signature:
    def side(key: str, shapes: Sequence[Shape], is_free: bool) -> tuple[Sharding | None, ...]:
        listed: Sequence[Mapping[str, Any]] = main.attrs.get(key) or [{}] * len(shapes)
        return tuple(
            annotations.first(_shardy_text(attrs), "" if shape.is_tuple else attrs.get("mhlo.sharding", ""))
            or (None if is_free else Sharding())
            for shape, attrs in zip(shapes, listed, strict=True)
            for _ in shape.leaves()
        )

    parameters = [parameter.shape for parameter in entry.parameters]
    return Signature(
        side("arg_attrs", parameters, propagates_to[0]),
        side("res_attrs", main.attrs["function_type"], propagates_to[1]),
    )


def mesh_groups(groups: Mapping[str, Any], meshes: Mapping[str, Mesh]) -> Groups:
    """Reads replica groups that are given as axes of a mesh."""
    stated = groups["mesh"]
    if isinstance(stated, dict):
        names, sizes = ([axis[key] for axis in stated["axes"]] for key in ("name", "size"))
        mesh = checked_mesh(names, sizes, stated["device_ids"].values() if "device_ids" in stated else ())
    else:
        mesh = meshes.get(stated) or parse_mesh(stated)

    def axis_of(axis: Mapping[str, Any]) -> Axis:
        part = re.findall(r"\d+", str(axis.get("sub_axis_info", "")))
        return checked_axis(mesh, axis["name"], *map(int, part))

    return mesh.groups([axis_of(axis) for axis in groups["axes"]])
