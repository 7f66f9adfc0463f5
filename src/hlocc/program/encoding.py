"""A program as JSON data and a list of binary blobs: the constants, then the kernels' code."""

from collections.abc import Sequence
from typing import Any

from hlocc.ir import Shape, dtypes
from hlocc.ir.dynamic_axes import DynamicAxes
from hlocc.ir.sharding import Tiling, Tilings
from hlocc.program import thunks as t
from hlocc.program.kernel import CompiledKernel, decode_tensor_maps

Json = dict[str, Any]


def encode(program: t.Program) -> tuple[Json, list[bytes]]:
    """A program as JSON data and blobs. Names and locations appear only under `name` and `origins`."""
    origins: list[tuple[str, str, str]] = []
    kernels, binaries = encode_kernels(program.kernels)

    def numbered(origin: t.Origin) -> int:
        origins.append((origin.name, origin.opcode, origin.location))
        return len(origins) - 1

    def thunks(sequence: Sequence[t.Thunk]) -> list[Json]:
        return [one(thunk) for thunk in sequence]

    def one(thunk: t.Thunk) -> Json:
        if isinstance(thunk, t.CopyThunk):
            return {"copy": thunk.source, "to": thunk.destination}
        if isinstance(thunk, t.ConditionalThunk):
            return {"switch": thunk.selector, "branches": [thunks(branch) for branch in thunk.branches]}
        if isinstance(thunk, t.WhileThunk):
            parts = {"condition": thunks(thunk.condition), "body": thunks(thunk.body)}
            return {"while": thunk.predicate, "trip_count": thunk.trip_count, **parts}
        work: Json = (
            {"kernel": thunk.kernel}
            if isinstance(thunk, t.KernelThunk)
            else {"library": thunk.name, "config": thunk.config}
        )
        return work | {
            "arguments": thunk.arguments,
            "first_written": thunk.first_written,
            "origins": [numbered(origin) for origin in thunk.origins],
            "written_types": thunk.written_types,
        }

    description = {
        "name": program.name,
        "target": program.target,
        "triple": program.triple,
        "features": program.features,
        "replicas": program.replicas,
        "partitions": program.partitions,
        "tilings": program.tilings,
        "parameters": [(shape.dtype.name, shape.dims) for shape in program.parameters],
        "results": [(shape.dtype.name, shape.dims) for shape in program.results],
        "donations": sorted(program.donations.items()),
        "temp_bytes": program.temp_bytes,
        **kernels,
        "thunks": thunks(program.thunks),
        "buffers": [(b.place, b.shape, numbered(b.origin), b.first, b.last) for b in program.buffers],
        "origins": origins,
    }
    if any(program.dynamic_axes):
        description["dynamic_axes"] = program.dynamic_axes
    return description, [program.constants, *binaries]


def encode_kernels(kernels: Sequence[CompiledKernel]) -> tuple[Json, list[bytes]]:
    """The part of a program's description that is about its kernels, and the blobs that follow the constants."""
    binaries = {binary: n for n, binary in enumerate(dict.fromkeys(k.binary for k in kernels), 1)}
    return {
        "blobs": 1 + len(binaries),
        "kernels": [
            {
                "name": kernel.name,
                "blob": binaries[kernel.binary],
                "grid": kernel.grid,
                "block": kernel.block,
                "dynamic_lds_bytes": kernel.dynamic_lds_bytes,
                "scalars": kernel.scalars,
            }
            | ({"tensor_maps": kernel.tensor_maps} if kernel.tensor_maps else {})
            | ({"is_cooperative": True} if kernel.is_cooperative else {})
            for kernel in kernels
        ],
    }, list(binaries)


def decode_kernels(description: Json, blobs: Sequence[bytes]) -> list[CompiledKernel]:
    return [
        CompiledKernel(
            k["name"],
            blobs[k["blob"]],
            tuple(k["grid"]),
            k["block"],
            k["dynamic_lds_bytes"],
            tuple(map(tuple, k["scalars"])),
            decode_tensor_maps(k.get("tensor_maps", ())),
            is_cooperative=k.get("is_cooperative", False),
        )
        for k in description["kernels"]
    ]


def decode(description: Json, blobs: Sequence[bytes]) -> t.Program:
    origins = [t.Origin(name, opcode, location) for name, opcode, location in description["origins"]]
    place = t.Slice._make

    def thunks(sequence: Sequence[Json]) -> tuple[t.Thunk, ...]:
        return tuple(map(one, sequence))

    def one(data: Json) -> t.Thunk:
        if "copy" in data:
            return t.CopyThunk(place(data["copy"]), place(data["to"]))
        if "switch" in data:
            return t.ConditionalThunk(place(data["switch"]), tuple(map(thunks, data["branches"])))
        if "while" in data:
            predicate = data["while"] and place(data["while"])
            return t.WhileThunk(
                thunks(data["condition"]), predicate, thunks(data["body"]), data["trip_count"]
            )
        facts = (
            tuple(map(place, data["arguments"])),
            data["first_written"],
            tuple(map(origins.__getitem__, data["origins"])),
            tuple(data["written_types"]),
        )
        if "kernel" in data:
            return t.KernelThunk(data["kernel"], *facts)
        return t.LibraryThunk(data["library"], data["config"], *facts)

    def shapes(key: str) -> list[Shape]:
        return [Shape(dtypes.by_name(name), tuple(dims)) for name, dims in description[key]]

    def tilings(side: Sequence[Sequence[Sequence[int]]]) -> tuple[Tiling, ...]:
        return tuple(Tiling(*map(tuple, fields)) for fields in side)

    return t.Program(
        name=description["name"],
        target=description["target"],
        parameters=shapes("parameters"),
        results=shapes("results"),
        thunks=thunks(description["thunks"]),
        kernels=decode_kernels(description, blobs),
        constants=blobs[0],
        temp_bytes=description["temp_bytes"],
        donations=dict(description["donations"]),
        buffers=[
            t.BufferReport(place(where), shape, origins[origin], first, last)
            for where, shape, origin, first, last in description["buffers"]
        ],
        triple=description["triple"],
        features=description["features"],
        replicas=description["replicas"],
        partitions=description["partitions"],
        tilings=Tilings(*map(tilings, sides)) if (sides := description.get("tilings")) else None,
        dynamic_axes=DynamicAxes(*(tuple(map(tuple, side)) for side in description.get("dynamic_axes", ()))),
    )
