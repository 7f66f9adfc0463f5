"""The text of one LLVM function. Writing text is several times as fast as building LLVM's objects from Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hlocc.ir import DType
from hlocc.targets import Target


@dataclass
class Globals:
    """What the functions of one module share."""

    definitions: dict[str, str] = field(default_factory=dict)  # by symbol
    library_functions: dict[str, None] = field(default_factory=dict)  # of ocml or libdevice, in order


class Writer:
    """Appends instructions to the current basic block, and reuses a pure one that is still in scope."""

    def __init__(self, target: Target, shared: Globals) -> None:
        self.target, self.globals = target, shared
        self.block = "entry"
        self.widened_from: dict[tuple[str, DType], str] = {}  # by an f32's name: its bits as a 16-bit float
        self.compared_floats: set[str] = set()  # by name: of these, LLVM may make a select a minimum
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._count = 0

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append("  " + text)

    def effect(self, text: str) -> str:
        """The name of the result of an instruction that runs each time that it is written."""
        name = self.fresh("%v")
        self._lines.append(f"  {name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """The name of the result of an instruction that depends on its operands alone."""
        if text not in self._known:
            self._known[text] = self.effect(text)
        return self._known[text]

    def alloca(self, element: str, count: int) -> str:
        name = self.fresh("%stack")
        self._allocas.append(f"  {name} = alloca [{count} x {element}], align 64")
        return name

    def begin_block(self, label: str) -> int:
        """Starts a basic block, and returns a handle by which `prepend` can add its phis later."""
        self.block = label
        self._lines.append(label + ":")
        return len(self._lines) - 1

    def prepend(self, handle: int, text: str) -> None:
        self._lines[handle] += "\n  " + text

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets the values made inside, since they do not dominate what follows."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    def function(self, header: str) -> str:
        return "\n".join([header + " {", "entry:", *self._allocas, *self._lines, "  ret void", "}"])
