"""Translates native modules, written in the subset that `language` describes, to LLVM IR."""

import ast
import builtins
import functools
import inspect
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from hlocc.native import language
from hlocc.native.language import WORD, Pointer, Struct, symbol_of

_ARITHMETIC: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr"},
}
_COMPARISONS: dict[type, str] = {
    **{ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"},
}
_PAUSE = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}


class Value(NamedTuple):
    word: str  # an i64 operand
    kind: Any = int


def translate(modules: Sequence[ModuleType], architecture: str) -> str:
    """The public functions of `modules`, and private copies of all else that they reach."""
    unit = _Unit(architecture)
    public = [
        value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, FunctionType) and value.__module__ == module.__name__ and name[0] != "_"
    ]
    for function in public:
        unit.reference(function)
    for function in unit.functions:  # grows as calls are found
        unit.definitions.append(_Function(unit, function).text(function in public))
    return "\n".join([*unit.globals.values(), *unit.definitions])


@functools.cache
def _syntax(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def _result_type(function: FunctionType) -> str:
    return "i32" if function.__annotations__.get("return") == language.CInt else "i64"


class _Unit:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.functions: list[FunctionType] = []
        self.definitions: list[str] = []
        self.globals: dict[Any, str] = {}

    def reference(self, thing: FunctionType | Struct | bytes) -> str:
        if isinstance(thing, bytes):
            name = f"@.text.{thing.hex()}"
            escaped = "".join(f"\\{byte:02x}" for byte in thing + b"\0")
            self.globals[name] = f'{name} = private constant [{len(thing) + 1} x i8] c"{escaped}"'
            return name
        name = "@" + symbol_of(thing)
        if isinstance(thing, Struct):
            self.globals[name] = f"{name} = hidden global [{len(thing.FIELDS)} x i64] zeroinitializer"
        elif hasattr(thing, "is_extern"):
            parameters = ", ".join(["i64"] * thing.__code__.co_argcount)
            self.globals[name] = f"declare {_result_type(thing)} {name}({parameters})"
        elif thing not in self.functions:
            self.functions.append(thing)
        return name


class _Function:
    def __init__(self, unit: _Unit, function: FunctionType) -> None:
        self.unit, self.function = unit, function
        self.variables: dict[str, Any] = {}
        self.lines: list[str] = []
        self.loops: list[tuple[str, str]] = []  # where `continue` and `break` go
        self.count = 0

    def text(self, is_public: bool) -> str:
        node = _syntax(self.function.__module__)[self.function.__name__]
        names = [argument.arg for argument in node.args.args]
        for name in names:
            self._store_variable(name, Value(f"%in.{name}", self.function.__annotations__[name]))
        self._block(node.body)
        parameters = ", ".join(f"i64 %in.{name}" for name in names)
        linkage = "hidden" if is_public else "internal"
        head = f'define {linkage} i64 @{symbol_of(self.function)}({parameters}) nounwind "no-builtins" {{'
        slots = [f"%var.{name} = alloca i64" for name in self.variables]
        return "\n".join([head, *slots, *self.lines, "ret i64 0", "}"])

    def _reject(self, node: ast.AST) -> SyntaxError:
        where = f"{self.function.__code__.co_filename}:{getattr(node, 'lineno', 0)}"
        return SyntaxError(f"{where}: native code cannot hold `{ast.unparse(node).splitlines()[0]}`")

    def _fresh(self) -> str:
        self.count += 1
        return f"n{self.count}"

    def _emit(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def _end_block(self, terminator: str, following: str | None = None) -> None:
        self.lines += [terminator, f"{following or self._fresh()}:"]

    def _branch(self, test: str, yes: str, no: str, following: str) -> None:
        self._end_block(f"br i1 {test}, label %{yes}, label %{no}", following)

    def _store_variable(self, name: str, value: Value) -> None:
        self.variables[name] = value.kind
        self.lines.append(f"store i64 {value.word}, ptr %var.{name}")

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, result in zip(targets, [self._value(value) for value in values], strict=True):
                    self._assign(target, result)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, operator, value):
                self._assign(target, self._value(ast.BinOp(target, operator, value)))
            case ast.Return(value):
                self._end_block(f"ret i64 {self._value(value).word if value else 0}")
            case ast.If(test, body, otherwise):
                yes, no, end = self._fresh(), self._fresh(), self._fresh()
                self._branch(self._test(test), yes, no, yes)
                self._block(body)
                self._end_block(f"br label %{end}", no)
                self._block(otherwise)
                self._end_block(f"br label %{end}", end)
            case ast.While(test, body, []):
                self._loop(test, body, [])
            case ast.For(ast.Name(name) as counter, ast.Call(ast.Name("range"), [*start, stop]), body, []):
                if len(start) > 1:
                    raise self._reject(node)
                limit = self._fresh()
                self._store_variable(limit, self._value(stop))
                self._store_variable(name, self._value(start[0]) if start else Value("0"))
                step = ast.AugAssign(counter, ast.Add(), ast.Constant(1))
                self._loop(ast.Compare(counter, [ast.Lt()], [ast.Name(limit)]), body, [step])
            case ast.Continue() | ast.Break():
                self._end_block(f"br label %{self.loops[-1][isinstance(node, ast.Break)]}")
            case _:
                raise self._reject(node)

    def _loop(self, test: ast.expr, body: Sequence[ast.stmt], step: Sequence[ast.stmt]) -> None:
        head, inside, latch, end = (self._fresh() for _ in range(4))
        self._end_block(f"br label %{head}", head)
        self._branch(self._test(test), inside, end, inside)
        self.loops.append((latch, end))
        self._block(body)
        self.loops.pop()
        self._end_block(f"br label %{latch}", latch)
        self._block(step)
        self._end_block(f"br label %{head}", end)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._store_variable(target.id, value)
        else:
            self.lines.append(f"store i64 {value.word}, ptr {self._place(target)[0]}")

    def _pointer(self, word: str) -> str:
        return self._emit(f"inttoptr i64 {word} to ptr")

    def _place(self, node: ast.expr) -> tuple[str, Any]:
        """The pointer to a field or an element, and the type of what lies there."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            raise self._reject(node)
        base, kind = self._value(node.value), int
        if isinstance(node, ast.Subscript) and base.kind is language.Words:
            index = self._value(node.slice).word
        elif isinstance(node, ast.Attribute) and node.attr in getattr(base.kind, "FIELDS", ()):
            index, kind = str(list(base.kind.FIELDS).index(node.attr)), base.kind.FIELDS[node.attr]
        else:
            raise self._reject(node)
        return self._emit(f"getelementptr i64, ptr {self._pointer(base.word)}, i64 {index}"), kind

    def _global(self, node: ast.expr) -> Any:
        """What a module-level name, or an attribute of a module or a class, stands for; else None."""
        if isinstance(node, ast.Name) and node.id not in self.variables:
            return self.function.__globals__.get(node.id, getattr(builtins, node.id, None))
        if isinstance(node, ast.Attribute) and isinstance(
            owner := self._global(node.value), ModuleType | type
        ):
            return getattr(owner, node.attr)
        return None

    def _test(self, node: ast.expr) -> str:
        return self._emit(f"icmp ne i64 {self._value(node).word}, 0")

    def _flag(self, bit: str) -> Value:
        return Value(self._emit(f"zext i1 {bit} to i64"))

    def _value(self, node: ast.expr) -> Value:
        known = node.value if isinstance(node, ast.Constant) else self._global(node)
        if isinstance(known, int):
            return Value(str(int(known)))
        if isinstance(known, FunctionType | Struct | bytes):
            return Value(self._emit(f"ptrtoint ptr {self.unit.reference(known)} to i64"), type(known))
        match node:
            case ast.Name(name) if name in self.variables:
                return Value(self._emit(f"load i64, ptr %var.{name}"), self.variables[name])
            case ast.Attribute(pointer, "address"):
                return Value(self._value(pointer).word)
            case ast.Attribute() | ast.Subscript():
                place, kind = self._place(node)
                return Value(self._emit(f"load i64, ptr {place}"), kind)
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                return Value(self._emit(f"{_ARITHMETIC[type(operator)]} i64 {self._pair(left, right)}"))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                predicate = _COMPARISONS[type(comparison)]
                return self._flag(self._emit(f"icmp {predicate} i64 {self._pair(left, right)}"))
            case ast.UnaryOp(ast.Not(), operand):
                return self._value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.UnaryOp(ast.USub(), operand):
                return self._value(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.IfExp(test, yes, no):
                result = ast.Name(self._fresh())
                self._statement(ast.If(test, [ast.Assign([result], yes)], [ast.Assign([result], no)]))
                return self._value(result)
            case ast.BoolOp(connective, [first, *rest]):
                result = ast.Name(self._fresh())
                self._assign(result, self._value(first))
                undecided = result if isinstance(connective, ast.And) else ast.UnaryOp(ast.Not(), result)
                for operand in rest:
                    self._statement(ast.If(undecided, [ast.Assign([result], operand)], []))
                return self._value(result)
            case ast.Call(keywords=[]):
                return self._call(node)
        raise self._reject(node)

    def _pair(self, left: ast.expr, right: ast.expr) -> str:
        return f"{self._value(left).word}, {self._value(right).word}"

    def _call(self, node: ast.Call) -> Value:
        callee = self._global(node.func)
        if callee is language.call or callee is min or callee is max:
            return self._intrinsic(ast.unparse(node.func).rpartition(".")[2], node)
        if isinstance(callee, type) and issubclass(callee, Pointer):
            return Value(self._value(node.args[0]).word, callee)
        if not isinstance(callee, FunctionType) or callee.__code__.co_argcount != len(node.args):
            raise self._reject(node)
        word = self._invoke(_result_type(callee), self.unit.reference(callee), node.args)
        return Value(word, callee.__annotations__.get("return"))

    def _invoke(self, result: str, callee: str, arguments: Sequence[ast.expr]) -> str:
        words = ", ".join(f"i64 {self._value(argument).word}" for argument in arguments)
        word = self._emit(f"call {result} {callee}({words})")
        return word if result == "i64" else self._emit(f"sext i32 {word} to i64")

    def _intrinsic(self, name: str, node: ast.Call) -> Value:
        emit, ordering = self._emit, f"seq_cst, align {WORD}"
        match name, node.args:
            case "min" | "max", [left, right]:
                return Value(self._invoke("i64", f"@llvm.s{name}.i64", [left, right]))
            case "address_of", [thing]:
                if isinstance(thing, ast.Constant) or self._global(thing) is not None:
                    return Value(self._value(thing).word)
                return Value(emit(f"ptrtoint ptr {self._place(thing)[0]} to i64"))
            case "stack", [size]:
                memory = emit(f"alloca i8, i64 {self._value(size).word}, align 16")
                return Value(emit(f"ptrtoint ptr {memory} to i64"))
            case "call" | "call_int", [callee, *arguments]:
                target = self._pointer(self._value(callee).word)
                return Value(self._invoke("i64" if name == "call" else "i32", target, arguments))
            case "load8" | "load32", [address]:
                loaded = emit(f"load i{name[4:]}, ptr {self._pointer(self._value(address).word)}")
                return Value(emit(f"{'zext i8' if name == 'load8' else 'sext i32'} {loaded} to i64"))
            case "store8", [address, value]:
                narrow = emit(f"trunc i64 {self._value(value).word} to i8")
                self.lines.append(f"store i8 {narrow}, ptr {self._pointer(self._value(address).word)}")
            case "atomic_load", [place]:
                return Value(emit(f"load atomic i64, ptr {self._place(place)[0]} {ordering}"))
            case "atomic_store" | "atomic_add", [place, value]:
                operands = f"ptr {self._place(place)[0]}, i64 {self._value(value).word}"
                return Value(
                    emit(f"atomicrmw {'add' if name == 'atomic_add' else 'xchg'} {operands} {ordering}")
                )
            case "compare_and_swap", [place, old, new]:
                words = f"i64 {self._value(old).word}, i64 {self._value(new).word}"
                outcome = emit(f"cmpxchg ptr {self._place(place)[0]}, {words} seq_cst {ordering}")
                return self._flag(emit(f"extractvalue {{i64, i1}} {outcome}, 1"))
            case "pause", []:
                self.lines.append(f"call void {_PAUSE[self.unit.architecture]}")
            case _:
                raise self._reject(node)
        return Value("0")
