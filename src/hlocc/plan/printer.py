"""A plan as text, for people to read: one line for each step, with the plans that it runs indented below."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from hlocc.plan.composite import CompositeKernel
from hlocc.plan.spec import KernelSpec
from hlocc.plan.steps import NOWHERE, Buffer, Launch, LibraryCall, Loop, Plan, Step, Switch, Tensor

_MAX_ORIGINS = 4


def print_plan(plan: Plan) -> str:
    return "".join(line + "\n" for line in _Printer().plan(plan, "entry"))


class _Printer:
    """Numbers tensors, kernels and buffers in the order in which they appear."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, int] = defaultdict(count().__next__)
        self._kernels: dict[KernelSpec, int] = defaultdict(count().__next__)
        self._buffers: dict[Buffer, int] = defaultdict(count().__next__)

    def plan(self, plan: Plan, title: str) -> Iterator[str]:
        yield f"{title}({self._definitions(plan.parameters)}) {{"
        yield from ("  " + line for step in plan.steps for line in self._step(step))
        yield f"  return {self._uses(plan.results)}"
        yield "}"

    def _step(self, step: Step) -> Iterator[str]:
        line = f"{self._definitions(step.writes)} = " if step.writes else ""
        line += f"{self._work(step)}({self._uses(step.reads)})"
        if step.bases:
            line += f" updating({self._uses(list(step.bases.values()))})"
        if step.origins:
            line += "  // " + " ".join(inst.opcode for inst in step.origins[-_MAX_ORIGINS:])
        yield line
        control = step.work.control if isinstance(step.work, Launch) else step.work
        branches = control.branches if isinstance(control, Switch) else []
        inner = {f"branch{number}": branch for number, branch in enumerate(branches)}
        if isinstance(loop := control, Loop):
            inner = {"while": loop.condition} if loop.trip_count is None else {}
            inner["do" if inner else f"repeat {loop.trip_count} times"] = loop.body
        yield from ("  " + line for title, plan in inner.items() for line in self.plan(plan, title))

    def _work(self, step: Step) -> str:
        match step.work:
            case Launch(CompositeKernel(kernels, root) as spec):
                return f"launch {self._kernel(spec)} {type(root).__name__}[{', '.join(map(self._kernel, kernels))}]"
            case Launch(spec):
                return f"launch {self._kernel(spec)}"
            case LibraryCall(name):
                return f"call {name}"
        return type(step.work).__name__.lower()

    def _kernel(self, spec: KernelSpec) -> str:
        return f"{type(spec).__name__}#{self._kernels[spec]}"

    def _uses(self, tensors: Sequence[Tensor]) -> str:
        return ", ".join(f"constant {x.shape}" if x.literal else f"%{self._tensors[x]}" for x in tensors)

    def _definitions(self, tensors: Sequence[Tensor]) -> str:
        return ", ".join(f"%{self._tensors[x]}: {x.shape}{self._place(x.buffer)}" for x in tensors)

    def _place(self, buffer: Buffer) -> str:
        if buffer is NOWHERE:
            return ""
        if buffer.place:
            stack, slot, _ = buffer.place
            return f"{self._place(stack)}+{slot.first}{slot.stride:+}*trip"
        if not buffer.is_scratch:
            return " @constant" if buffer.literal else f" @argument{buffer.argument}"
        return f" @buffer{self._buffers[buffer]}" if buffer.offset is None else f" @scratch+{buffer.offset}"
