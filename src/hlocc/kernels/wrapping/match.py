"""The `prologue-epilogue` pass: moves the elementwise ops around a wrappable op into it, where that saves a store."""

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import users_of
from hlocc.ir.rewrite import rewrite
from hlocc.kernels import all_families
from hlocc.kernels.wrapping.op import Wrapped
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context
from hlocc.passes.rounding import mark_rounded, mark_rounded_values

_MAX_OPS = 32  # a kernel repeats them at each of its loads
_MAX_LARGE_SOURCES = 4
_INLINED_MOVES = {"reshape", "broadcast", "slice", "dynamic-slice", "iota", "bitcast-convert"}


def wrap_kernels(module: Module, context: Context) -> None:
    wrappable = all_families().wrappable
    if found := [c for c in module.computations() if c.has(*wrappable)]:
        mark_rounded_values(module)
        for computation in found:
            matcher = _Matcher(computation)
            for inst in computation.instructions:
                if inst.opcode in wrappable and inst.shape.nbytes:
                    matcher.wrap(inst)
            rewrite(computation, matcher.replacements.get)
        dce(module)


def _can_inline(inst: Instruction) -> bool:
    is_scalar_constant = inst.opcode == "constant" and inst.shape.size == 1
    return inst.op.is_elementwise or inst.opcode in _INLINED_MOVES or is_scalar_constant


def _is_arithmetic(inst: Instruction) -> bool:
    return _is_arithmetic(inst.operands[0]) if inst.opcode == "reshape" else inst.op.is_elementwise


class _Matcher:
    def __init__(self, computation: Computation) -> None:
        self.root, self.users = computation.root, users_of(computation)
        self.order = {inst: number for number, inst in enumerate(computation.instructions)}
        self.replacements: dict[Instruction, Instruction] = {}
        self.depth: dict[Instruction, int] = {}  # the most wrappable ops on a path to it
        for inst in computation.instructions:
            depth = max((self.depth[x] for x in inst.operands), default=0)
            self.depth[inst] = depth + 1 if inst.opcode in all_families().wrappable else depth

    def wrap(self, core: Instruction) -> None:
        results = build.unpack(core)
        if core.shape.is_tuple:
            if core is self.root or not all(isinstance(x.op, ops.GetTupleElement) for x in self.users[core]):
                return
            for user in self.users[core]:
                results[user.op_as(ops.GetTupleElement).index] = user
        roots = [self._epilogue_root(x) if x in self.users else x for x in results]
        epilogues = [
            self._expression(root, core, x) if root is not x else set() for root, x in zip(roots, results)
        ]
        roots = [root if epilogue else x for root, x, epilogue in zip(roots, results, epilogues)]
        private = [x for x in core.operands if self.users[x] == [core] and x.dims and x is not self.root]
        inlined = set().union(*epilogues, *(self._expression(x, core) for x in private))
        if not inlined:
            return
        copies: dict[Instruction, Instruction] = {}
        parameters: dict[Instruction, Instruction] = {}

        def copy(inst: Instruction) -> Instruction:
            if inst not in inlined and inst is not core and inst not in results:
                return parameters.setdefault(inst, build.parameter(len(parameters), inst.shape))
            if inst not in copies:
                copies[inst] = inst.with_operands([copy(x) for x in inst.operands])
            return copies[inst]

        root = build.pack([copy(x) for x in roots])
        wrapped = build.make(Wrapped(Computation.of("wrapped", [*parameters.values()], root)), *parameters)
        wrapped.name, wrapped.location = core.name, core.location
        self.replacements.update(zip(roots, build.unpack(wrapped)))

    def _is_stored(self, inst: Instruction) -> bool:
        return inst is self.root or not all(map(_can_inline, self.users[inst]))

    def _epilogue_root(self, result: Instruction) -> Instruction:
        """The stored value that all uses of `result` lead to, element by element. Without one, `result`."""
        chain, pending = [result], set(self.users[result])
        while pending and len(chain) <= _MAX_OPS and not self._is_stored(chain[-1]):
            chain.append(min(pending, key=self.order.__getitem__))
            pending.remove(chain[-1])
            if not (chain[-1].op.is_elementwise or chain[-1].opcode == "reshape"):
                break
            if not pending and self._is_stored(chain[-1]):
                return chain[-1]
            pending.update(self.users[chain[-1]])
        return result

    def _expression(
        self, root: Instruction, core: Instruction, result: Instruction | None = None
    ) -> set[Instruction]:
        """The ops that compute `root` from `result` and from arrays in memory, or none if inlining gains nothing."""
        inlined: set[Instruction] = set()
        sources, pending, size = set(), [root], root.shape.size
        while pending and len(inlined) <= _MAX_OPS:
            if (inst := pending.pop()) is result or inst in inlined:
                continue
            is_kept = inst is not root and (self._is_stored(inst) or 1 < inst.shape.size < size)
            if not _can_inline(inst) or inst in self.replacements or (is_kept and _is_arithmetic(inst)):
                sources.add(inst)
            else:
                inlined.add(inst)
                pending += inst.operands
        large = [x for x in sources if x.shape.size >= size]
        if (
            pending
            or all(x.opcode == "reshape" for x in inlined)
            or len(large) > _MAX_LARGE_SOURCES
            # The fused loop that makes such a source would have computed `root` too.
            or any((x.op.is_elementwise or x.op.is_movement) and x not in self.replacements for x in large)
            # Such a source might wait for `core`.
            or any(self.depth[x] >= self.depth[core] for x in sources)
        ):
            return set()
        # These are also computed elsewhere, and must be the same number there.
        repeated: set[Instruction] = set()
        for inst in sorted(inlined - {root}, key=self.order.__getitem__, reverse=True):
            if any(user in repeated or user not in inlined for user in self.users[inst]):
                repeated.add(inst)
        mark_rounded(repeated)
        return inlined
