"""Writes the text of one LLVM function, reusing any value that is already computed and in scope."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hlocc.targets import Target


class Reg(NamedTuple):
    """An LLVM value. `lanes` is 0 for a scalar, which stands for the same value in every lane."""

    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def integer(value: int, element: str) -> Reg:
    bits = int(element[1:])
    return Reg(str((value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)), element)


def real(value: float, element: str) -> Reg:
    if element == "float":
        value = struct.unpack("f", struct.pack("f", value))[0]
    return Reg(f"0x{struct.unpack('Q', struct.pack('d', value))[0]:016X}", element)


Operand = Reg | int | float
SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8}
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}


def mangled(element: str, lanes: int) -> str:
    return (f"v{lanes}" if lanes else "") + _MANGLED.get(element, element)


class Writer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.globals: dict[str, str] = {}
        self.library_functions: dict[str, None] = {}
        self.compared_floats: set[Reg] = set()
        self.block = "entry"
        self._known: dict[str, str] = {}
        self._count = 0

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, text: str) -> None:
        self.lines.append("  " + text)

    def effect(self, text: str, element: str, lanes: int = 0) -> Reg:
        """An instruction that runs each time that it is written."""
        name = "%" + self.fresh()
        self.lines.append(f"  {name} = {text}")
        return Reg(name, element, lanes)

    def pure(self, text: str, element: str, lanes: int = 0) -> Reg:
        if text not in self._known:
            self._known[text] = self.effect(text, element, lanes).name
        return Reg(self._known[text], element, lanes)

    def finish(self, header: str, trailer: str = "") -> str:
        body = [header + " {", "entry:", *self.allocas, *self.lines, "  ret void", "}", trailer]
        return "\n".join([*self.globals.values(), *body])

    # Values

    def spread(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Reg(f"splat ({value})", value.element, lanes)
        one = self.pure(
            f"insertelement {vector_type(value.element, lanes)} poison, {value}, i32 0", value.element, lanes
        )
        return self.shuffle(one, [0] * lanes)

    def matched(self, *values: Operand) -> list[Reg]:
        """The values with equal lanes. Numbers take the type of the last register."""
        registers = [value for value in values if isinstance(value, Reg)]
        element, lanes = registers[-1].element, max([value.lanes for value in registers])
        literal = integer if element[0] == "i" else real
        return [self.spread(v if isinstance(v, Reg) else literal(v, element), lanes) for v in values]  # type: ignore[arg-type]

    def binary(self, op: str, x: Operand, y: Operand) -> Reg:
        x, y = self.matched(x, y)
        return self.pure(f"{op} {x}, {y.name}", "i1" if "cmp " in op else x.element, x.lanes)

    def select(self, choice: Reg, x: Operand, y: Operand) -> Reg:
        x, y = self.matched(x, y)
        lanes = max(choice.lanes, x.lanes)
        return self.pure(
            f"select {choice}, {self.spread(x, lanes)}, {self.spread(y, lanes)}", x.element, lanes
        )

    def cast(self, op: str, x: Reg, element: str) -> Reg:
        if x.element == element:
            return x
        return self.pure(f"{op} {x} to {vector_type(element, x.lanes)}", element, x.lanes)

    def resize(self, x: Reg, element: str, signed: bool = False) -> Reg:
        if x.name.isdigit() and int(x.name) < 2**31 and element in ("i32", "i64"):
            return Reg(x.name, element)
        grows = int(element[1:]) > int(x.element[1:])
        return self.cast(("sext" if signed else "zext") if grows else "trunc", x, element)

    def lane(self, x: Reg, lane: int) -> Reg:
        return self.pure(f"extractelement {x}, i32 {lane}", x.element) if x.lanes else x

    def vector(self, parts: Sequence[Reg]) -> Reg:
        result = Reg("poison", parts[0].element, len(parts))
        for lane, part in enumerate(parts):
            result = self.pure(f"insertelement {result}, {part}, i32 {lane}", part.element, len(parts))
        return result

    def each_lane(self, function: Callable[..., Reg], *values: Reg) -> Reg:
        lanes = max(value.lanes for value in values)
        if not lanes:
            return function(*values)
        return self.vector([function(*(self.lane(v, lane) for v in values)) for lane in range(lanes)])

    def any_lane(self, x: Reg) -> Reg:
        return self.call(f"llvm.vector.reduce.or.v{x.lanes}i1", "i1", 0, x) if x.lanes else x

    def shuffle(self, x: Reg, picks: Sequence[int], y: Reg | None = None) -> Reg:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.pure(f"shufflevector {x}, {y or x.type + ' poison'}, {mask}", x.element, len(picks))

    def call_text(self, name: str, result: str, args: Sequence[Reg], attributes: str = "") -> str:
        self.globals[name] = f"declare {result} @{name}({', '.join(arg.type for arg in args)}) {attributes}"
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, element: str, lanes: int, *args: Reg) -> Reg:
        """A function of its arguments alone."""
        text = self.call_text(name, vector_type(element, lanes), args, "nounwind willreturn memory(none)")
        return self.pure(text, element, lanes)

    def intrinsic(self, name: str, *values: Operand) -> Reg:
        args = self.matched(*values)
        element, lanes = args[0].element, args[0].lanes
        return self.call(f"llvm.{name}.{mangled(element, lanes)}", element, lanes, *args)

    # Memory

    def address(self, base: Reg, element: str, offset: Operand) -> Reg:
        offset = offset if isinstance(offset, Reg) else integer(int(offset), "i32")
        if offset.element == "i32" and base.element != "ptr addrspace(3)":
            offset = self.resize(offset, "i64")
        return self.pure(f"getelementptr {element}, {base}, {offset}", base.element, offset.lanes)

    def load(self, address: Reg, element: str, lanes: int, align: int) -> Reg:
        return self.effect(f"load {vector_type(element, lanes)}, {address}, align {align}", element, lanes)

    def store(self, value: Reg, address: Reg, align: int, volatile: bool = False) -> None:
        self.do(f"store {'volatile ' * volatile}{value}, {address}, align {align}")

    def prefetch(self, address: Reg) -> None:
        self.do(
            self.call_text("llvm.prefetch.p0", "void", [address, *(integer(n, "i32") for n in (0, 3, 1))])
        )

    def spill(self, value: Reg, array: Reg, offset: Operand, volatile: bool = False) -> None:
        """Stores into an array of registers, on the stack or in LDS."""
        value = self.resize(value, "i8") if value.element == "i1" else value
        self.store(value, self.address(array, value.element, offset), SIZES[value.element], volatile)

    def fill(self, array: Reg, offset: Operand, element: str, lanes: int = 0) -> Reg:
        held = "i8" if element == "i1" else element
        return self.cast(
            "trunc", self.load(self.address(array, held, offset), held, lanes, SIZES[held]), element
        )

    def stack_array(self, element: str, count: int) -> Reg:
        name = "%" + self.fresh("stack")
        self.allocas.append(f"  {name} = alloca [{count} x {element}], align 64")
        return Reg(name, "ptr")

    # Control flow

    def start(self, label: str) -> None:
        self.lines.append(label + ":")
        self.block = label

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Values made inside do not dominate what follows."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Reg | None, then_go_to: str | None = None) -> Iterator[None]:
        if condition is None:
            yield
            return
        then, after = self.fresh("then"), self.fresh("after")
        self.do(f"br {condition}, label %{then}, label %{after}")
        self.start(then)
        with self.scope():
            yield
        self.do(f"br label %{then_go_to or after}")
        self.start(after)

    def loop(
        self,
        begin: Operand,
        end: Operand,
        body: Callable[[Reg, list[Reg]], Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
        step: int = 1,
        while_: Callable[[list[Reg]], Reg] | None = None,
    ) -> list[Reg]:
        """`for i in range(begin, end, step): carried = body(i, carried)`. One bound must be a register."""
        begin, end = self.matched(begin, end)
        head, inside, after = self.fresh("head"), self.fresh("body"), self.fresh("after")
        starts, entry = [begin, *carried], self.block
        state = [Reg("%" + self.fresh("phi"), start.element, start.lanes) for start in starts]
        self.do(f"br label %{head}")
        self.start(head)
        phis_at = len(self.lines)
        with self.scope():
            goes_on = self.effect(f"icmp slt {state[0]}, {end.name}", "i1")
            goes_on = self.binary("and", goes_on, while_(state[1:])) if while_ else goes_on
            self.do(f"br {goes_on}, label %{inside}, label %{after}")
            self.start(inside)
            results = [
                self.spread(new, old.lanes) for new, old in zip(body(state[0], state[1:]) or (), carried)
            ]
            results.insert(0, self.binary("add nsw", state[0], step))
        self.do(f"br label %{head}")
        self.lines[phis_at:phis_at] = [
            f"  {phi.name} = phi {phi.type} [{start.name}, %{entry}], [{result.name}, %{self.block}]"
            for phi, start, result in zip(state, starts, results)
        ]
        self.start(after)
        return state[1:]
