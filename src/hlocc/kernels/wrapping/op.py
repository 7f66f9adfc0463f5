"""The op that holds another with its prologues and epilogues, and its lowering."""

from dataclasses import dataclass
from functools import partial

from hlocc.dsl import KernelBuilder
from hlocc.dsl.computed import Formula, computed_arguments
from hlocc.ir import Computation, Instruction, Shape, ops
from hlocc.ir.ops.base import ANY_NUMBER
from hlocc.ir.ops.rules import require
from hlocc.ir.rewrite import instantiate
from hlocc.kernels import all_families
from hlocc.loops import index as ix
from hlocc.loops.elements import Elements
from hlocc.loops.scalar import Function
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Launch, Tensor


@ops.define("wrapped", ANY_NUMBER)
class Wrapped(ops.InternalOp):
    """Runs `body`: one wrappable op, what computes its operands, and what each of its results goes through."""

    body: Computation

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require(list(operands) == [x.shape for x in self.body.parameters], "the operands do not fit the body")
        return self.body.root.shape

    def flops(self, inst: Instruction) -> int:
        return sum(x.op.flops(x) for x in self.body.instructions)

    def decompose(self, inst: Instruction) -> Instruction:
        return instantiate(self.body, inst.operands)


@dataclass(frozen=True)
class WrappedKernel(LlvmKernel):
    """A kernel with formulas for some of its arguments, by their numbers."""

    inner: LlvmKernel
    formulas: tuple[tuple[int, Formula], ...]

    def build(self, k: KernelBuilder) -> None:
        k.adapt_arguments = partial(computed_arguments, k, dict(self.formulas))
        self.inner.build(k)


def lower_wrapped(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    """Lowers the inner op on tensors that do not exist, and wraps each launch that touches one."""
    body, families = inst.op_as(Wrapped).body, all_families()
    [core] = [x for x in body.instructions if x.opcode in families.wrappable]
    parts = [x for x in body.instructions if x.operands == (core,)] if core.shape.is_tuple else [core]
    tensors = dict(zip([*body.parameters, *body.results], [*operands, *b.results]))
    formulas: dict[Tensor, tuple[Formula, list[Tensor]]] = {}
    destinations: dict[Tensor, Tensor] = {}

    def stand_in(value: Instruction, root: Instruction) -> Tensor:
        if value in tensors:
            return tensors[value]
        elements, tensor = Elements({*body.parameters, *parts}), Tensor(value.shape, inst)
        elements.inputs[value] = 0
        element = elements.element(root, ix.variable(0, root.shape.size))
        function, (_, *sources) = Function(tuple(elements.nodes.items), (element,)), elements.inputs
        formula = Formula(function, root.shape, tuple(x.shape for x in sources))
        formulas[tensor], destinations[tensor] = (
            (formula, [tensors[x] for x in sources]),
            tensors.get(root, tensor),
        )
        return tensor

    inner = StepBuilder(inst, list(map(stand_in, parts, body.results)), b.target)
    written = families.lowerings[core.opcode](core, [stand_in(x, x) for x in core.operands], inner)
    assert written == inner.results, "the lowering of a wrappable op must write the builder's results"
    for step in inner.steps:
        if used := {n: formulas[x] for n, x in enumerate([*step.reads, *step.writes]) if x in formulas}:
            assert isinstance(step.work, Launch) and isinstance(step.work.spec, LlvmKernel)
            step.work = Launch(WrappedKernel(step.work.spec, tuple((n, f) for n, (f, _) in used.items())))
            step.reads = [x for _, xs in used.values() for x in xs] + [
                x for x in step.reads if x not in formulas
            ]
            step.writes = [destinations.get(x, x) for x in step.writes]
        step.origins[:0] = [x for x in body.instructions if x.location]
        b.steps.append(step)
    return b.results
