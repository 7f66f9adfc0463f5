"""A `torch.export` program as one module, with its weights as constants."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from hlocc.errors import ParseError, UnsupportedError
from hlocc.ir import Computation, Module, array, build, dtypes, ops
from hlocc.ir.array import Array
from hlocc.pytorch import tensors
from hlocc.pytorch.decompositions import COMPOSITES, decompositions, is_kept_whole
from hlocc.pytorch.graph import Graph, Node, TensorSpec, Value, from_fx, size_readers, specialized
from hlocc.pytorch.lowerings import cast
from hlocc.pytorch.lowerings.table import lowest
from hlocc.pytorch.pieces import Builder, require_lowering
from hlocc.pytorch.settings import current_settings
from hlocc.pytorch.transposes import sink_transposes

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION, OutputKind.PARAMETER_MUTATION)


def load(path: Path) -> ExportedProgram:
    try:
        return torch.export.load(path)
    except (RuntimeError, ValueError, KeyError, AssertionError, zipfile.BadZipFile) as error:
        raise ParseError(f"{path}: PyTorch {torch.__version__} cannot read this program: {error}") from error


def module_of(program: ExportedProgram) -> Module:
    """The parameters are the user's tensors, then the buffers that the model changes.

    The results are the model's, then the new value of each tensor that it changes, which is donated to it.
    """
    table = torch.export.default_decompositions()
    for op in [op for op, _ in table.items() if is_kept_whole(op)]:
        del table[op]
    table.update(decompositions() | COMPOSITES)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch warns of its own code
        program = program.run_decompositions(table)
    graph, signature = _for_example_sizes(program), program.graph_signature
    state = program.state_dict | program.constants
    names = [spec.target or spec.arg.name for spec in signature.input_specs]
    changed = [
        (spec.target, x) for spec, x in zip(signature.output_specs, graph.outputs) if spec.kind in _MUTATIONS
    ]

    inputs = {name: x for name, x in zip(names, graph.inputs) if isinstance(x.spec, TensorSpec)}
    given = [name for name, spec in zip(names, signature.input_specs) if spec.kind is InputKind.USER_INPUT]
    given = [name for name in dict.fromkeys([*given, *dict(changed)]) if name in inputs]
    builder = Builder(graph, current_settings(), _lasting_seed())
    parameters = [build.parameter(n, tensors.shape_of(inputs[name].tensor)) for n, name in enumerate(given)]
    for name, parameter in zip(given, parameters):
        parameter.name, builder.arrays[inputs[name]] = name, Array(parameter)
    weights = {x: state[name] for name, x in inputs.items() if name not in given} | graph.constants
    for value, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            builder.arrays[value] = Array(build.constant(tensors.to_numpy(weight)))
    for node in graph.nodes:
        _lower(builder, node)

    outputs = [
        x for spec, x in zip(signature.output_specs, graph.outputs) if spec.kind is OutputKind.USER_OUTPUT
    ]
    results = [_result(builder, x) for x in outputs if x is not None]
    donations = {given.index(name): len(results) + place for place, (name, _) in enumerate(changed)}
    results += [builder.read(x) for _, x in changed]
    entry = Computation.of("main", parameters, array.pack(results).inst)
    return Module("model", sink_transposes(entry), donations)


def _for_example_sizes(program: ExportedProgram) -> Graph:
    graph = from_fx(program.graph_module, "model")
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = {size: read(examples) for size, read in size_readers(graph).items()}
    if sizes:
        warnings.warn(
            "the program has dynamic sizes, and is compiled for those of its example inputs", stacklevel=4
        )
    return specialized(graph, sizes)


def _lasting_seed() -> Array:
    """There is no generator to draw from, so the seed is a counter that goes on from run to run."""
    counter = array.make(ops.RngGetAndUpdateState(1))
    return counter.astype(dtypes.U32)


def _lower(builder: Builder, node: Node) -> None:
    try:
        require_lowering(node)
        builder.lower(node)
    except UnsupportedError as reason:
        place, why = f"{node.location}: " if node.location else "", str(reason) or "it needs Python"
        raise UnsupportedError(f"{place}cannot compile {node.title}, since {why}") from None


def _result(builder: Builder, output: Any) -> Array:
    """A compiled file cannot raise an error, so after a failed check a float is NaN, and an integer the lowest."""
    if not isinstance(output, Value):
        return cast(output, tensors.element_type(torch.tensor(output).dtype))
    result = builder.read(output)
    if not builder.effects.checks:
        return result
    is_inexact = result.dtype.is_float or result.dtype.is_complex
    return array.where(
        builder.effects.all_passed(), result, float("nan") if is_inexact else lowest(result.dtype)
    )
