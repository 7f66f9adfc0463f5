"""The builder of one kernel, for a GPU or the CPU.

A kernel is a grid of blocks, each of `threads` threads that share memory and meet at barriers. On the CPU a
block is a task of the thread pool, with one thread, so that a kernel written for blocks runs there unchanged.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from hlocc.dsl import formats
from hlocc.dsl.abi import SHARED_POOL, Abi, CpuAbi, GpuAbi, Parameter, SubroutineAbi, define_shared
from hlocc.dsl.control import ControlFlow
from hlocc.dsl.functions import minimum
from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.lanes import exchange
from hlocc.dsl.ref import GENERIC, MAX_ALIGNMENT, SHARED, Pointer, Ref
from hlocc.dsl.scalar_ops import apply_node
from hlocc.dsl.source import LlvmSource
from hlocc.dsl.value import Condition, Integer, Value, llvm_type, map_lanes
from hlocc.dsl.writer import Globals, Writer
from hlocc.errors import UnsupportedError
from hlocc.intmath import ceil_div
from hlocc.ir import DType, dtypes
from hlocc.ir.dtypes import U8, U32, U64
from hlocc.loops.scalar import Node
from hlocc.program.kernel import TensorMap
from hlocc.targets import Target

BLOCK = 256  # the threads of a GPU's block, unless a kernel has a reason for another number
_MAX_BLOCKS = 2**31 - 1
_CPU_TASK_WORK = 1 << 14  # elements that are worth handing to another thread


class BlockSizeError(Exception):
    """A kernel cannot be a subroutine, since it needs other blocks than its caller's."""


class Subroutine(NamedTuple):
    """A kernel that another calls, once for each of its `blocks`."""

    name: str
    blocks: int
    text: str
    shared_bytes: int


class KernelBuilder(ControlFlow):
    """A kernel declares its `arguments`, and does its work inside one `grid` or `items` block."""

    def __init__(self, target: Target, caller: "KernelBuilder | None" = None) -> None:
        super().__init__(Writer(target, caller._writer.globals if caller else Globals()))
        self.target = target
        self.copies = 1  # independent runs in one launch; set it before declaring the arguments
        self.low_occupancy = False  # too few threads to fill the chip, so each may have all the registers
        self.is_cooperative = False  # its blocks wait for each other, so all must be on the chip at once
        self.is_plain = False  # its code is as it should run, so that LLVM may do less
        self.needs_strength_reduction = True  # of its loops, on an NVIDIA GPU
        self.required_threads = BLOCK if caller else None  # a subroutine has its caller's block
        # Answers the next `arguments` in its place.
        self.adapt_arguments: Callable[..., list[Ref]] | None = None
        self.blocks = self.threads = 1
        self._abi: Abi = (SubroutineAbi if caller else GpuAbi if target.is_gpu else CpuAbi)(self._writer)
        self._layers = 1  # along z, if the blocks are too many for x
        self._copy: Value | None = None
        self._subroutines: list[Subroutine] = []

    def finish(self, name: str) -> LlvmSource:
        if pool := max((subroutine.shared_bytes for subroutine in self._subroutines), default=0):
            define_shared(self._writer, SHARED_POOL, U8, pool)
        shared = self._writer.globals
        parts = [*shared.definitions.values(), self._function(name), *(s.text for s in self._subroutines)]
        if self.target.is_gpu:
            grid = (ceil_div(self.blocks, self._layers), self.copies, self._layers)
        else:
            grid = (self.blocks * self.copies, 1, 1)
        functions = tuple(shared.library_functions)
        source = LlvmSource(
            "\n".join(parts), grid, self.threads, functions, self.is_cooperative, self.is_plain
        )
        if not isinstance(abi := self._abi, GpuAbi):
            return source
        return source._replace(
            dynamic_lds_bytes=abi.dynamic_lds_bytes,
            tensor_maps=tuple(abi.tensor_maps),
            needs_strength_reduction=self.needs_strength_reduction,
        )

    def _function(self, name: str) -> str:
        return self._writer.function(self._abi.header(name, self.threads, self.low_occupancy))

    def apply(self, node: Node, args: Sequence[Value], source: DType) -> Value:
        """The value of a constant or an elementwise node, whose first argument has the element type `source`."""
        return apply_node(self._writer, node, args, source)

    # Memory

    def arguments(
        self,
        reads: Sequence[DType],
        writes: Sequence[DType],
        *,
        aliased: Container[int] = (),
        align: int = MAX_ALIGNMENT,
    ) -> list[Ref]:
        """The kernel's arrays, flat: those that it reads, then those that it writes.

        `aliased` numbers those that share memory with another, or in which a thread reads what another of its
        block wrote. With several copies, a CPU kernel must call this inside its `grid`.
        """
        if adapt := self.adapt_arguments:
            self.adapt_arguments = None
            return adapt(reads, writes, aliased, align)
        types = [*reads, *writes]
        parameters = [Parameter(n >= len(reads), n in aliased, align) for n in range(len(types))]
        pointers = self._abi.pointers(parameters, self.copies, self._own_copy())
        return [
            Ref(self._writer, pointer, dtype, is_constant=not (parameter.is_written or parameter.is_aliased))
            for pointer, dtype, parameter in zip(pointers, types, parameters)
        ]

    def _own_copy(self) -> Value:
        if self.copies == 1:
            return self.constant(0)
        if isinstance(self._abi, GpuAbi):
            return self._abi.block_id("y")
        assert self._copy is not None
        return self._copy

    def shared(self, dtype: DType, count: int) -> Ref:
        """A flat array that the threads of a block share: in LDS, or on the CPU's stack."""
        pointer = self._abi.shared(formats.storage_type(dtype), count)
        return Ref(self._writer, pointer, dtype, index_type=U32 if pointer.space == SHARED else U64)

    def dynamic_shared(self, dtype: DType, count: int, align: int = MAX_ALIGNMENT) -> Ref:
        """A shared array in the LDS that a GPU's launch asks for. Only that may pass 48 KiB on NVIDIA's chips."""
        assert isinstance(self._abi, GpuAbi)
        pointer = self._abi.dynamic_shared(dtype.itemsize * count, align)
        return Ref(self._writer, pointer, dtype, index_type=U32)

    def tensor_map(self, tensor: TensorMap) -> Pointer:
        """One more parameter, after the `arguments`, through which the bulk copy engine reads one of them."""
        assert isinstance(self._abi, GpuAbi)
        return self._abi.tensor_map(tensor)

    def stack(self, dtype: DType, count: int) -> Ref:
        """A flat array on the stack of a CPU's thread."""
        name = self._writer.alloca(llvm_type(formats.storage_type(dtype)), count)
        return Ref(self._writer, Pointer(name, GENERIC), dtype)

    # The grid

    @contextmanager
    def grid(self, blocks: int, threads: int = BLOCK) -> Iterator[Value]:
        """Runs the body in each block, and gives the block's number: a u32 on a GPU, a u64 on the CPU."""
        if isinstance(self._abi, GpuAbi):
            if self.required_threads not in (None, threads):
                raise BlockSizeError(f"a subroutine has {self.required_threads} threads, not {threads}")
            self.blocks, self.threads = blocks, threads
            block = self._block_number(self._abi)
            with self.when(blocks % self._layers == 0 or block < blocks):
                yield block
            return
        with self._nonempty_range(*self.task_range(blocks)) as task:
            if self.copies > 1:
                self._copy, task = divmod(task, blocks)
            yield task

    def fit_blocks(self, count: int) -> None:
        """Gives a thread as many registers as leave room for so many blocks of four waves on a compute unit."""
        assert isinstance(self._abi, GpuAbi)
        self._abi.resident_blocks = count

    def _block_number(self, abi: GpuAbi) -> Value:
        """Folds blocks that do not fit along x into layers, the last of which may reach past the end."""
        if self.blocks > _MAX_BLOCKS:
            raise UnsupportedError(
                f"an array is too large: its kernel needs {self.blocks} blocks, and a GPU runs {_MAX_BLOCKS}"
            )
        if not isinstance(abi, SubroutineAbi):
            self._layers = max(ceil_div(self.blocks, self.target.max_grid_blocks(self.threads)), 1)
        if self._layers == 1:
            return abi.block_id("x")
        return abi.block_id("z") * ceil_div(self.blocks, self._layers) + abi.block_id("x")

    def task_range(self, tasks: int) -> tuple[Value, Value]:
        """For a CPU kernel that loops by itself in place of `grid`: the tasks that this call must run.

        There is at least one.
        """
        assert isinstance(self._abi, CpuAbi)
        self.blocks = tasks
        if tasks * self.copies == 1:
            return self.constant(0, U64), self.constant(1, U64)
        return self._abi.task_range()

    @property
    def task_threads(self) -> Value:
        """How many threads share the tasks of a CPU kernel's launch. It is the same in each of their calls."""
        assert isinstance(self._abi, CpuAbi)
        return self._abi.threads()

    @contextmanager
    def items(self, count: int, work: int, *, team: int = 1, threads: int = BLOCK) -> Iterator[Value]:
        """Runs the body for each of `count` independent items, and gives the item's number as a u64.

        On a GPU, `team` of a block's `threads` run an item together. The CPU groups items into tasks by their
        `work`, in elements.
        """
        if not self.target.is_gpu:
            each = ceil_div(_CPU_TASK_WORK, work)
            begin, end = self.task_range(ceil_div(count, each))
            with self.range(begin * each, minimum(end * each, count)) as item:
                yield item
            return
        each = threads // team
        with self.grid(ceil_div(count, each), threads) as block:
            item = block.to(U64) * each
            if each > 1:
                item += self.thread // team
            with self.when(count % each == 0 or item < count):
                yield item

    # The threads of a block

    @property
    def thread(self) -> Value:
        """This thread's number in its block."""
        if not self.target.is_gpu:
            return self.constant(0)
        return Value(self._writer, self._writer.pure(BY_VENDOR[self.target.vendor].thread_id), U32)

    @property
    def is_first_thread(self) -> Condition:
        return self.thread == 0 if self.target.is_gpu else True

    def strided(
        self, start: Integer, stop: Integer | None = None, step: int = 1
    ) -> AbstractContextManager[Value]:
        """A `range` of u32 whose iterations are dealt out to the threads of the block."""
        start, stop = (0, start) if stop is None else (start, stop)
        return self.range(self.thread * step + start, stop, step * self.threads)

    def barrier(self) -> None:
        """Waits for all threads of the block, and shows each what the others wrote."""
        for line in BY_VENDOR[self.target.vendor].barrier if self.target.is_gpu else ():
            self._writer.statement(line)

    # The lanes of a GPU's wave. Every lane must take part in these.

    @property
    def lane(self) -> Value:
        """This thread's number in its wave."""
        return self.thread & self.target.wave_size - 1

    @property
    def wave(self) -> Value:
        """The number of this thread's wave in its block."""
        return self.thread // self.target.wave_size

    def wave_barrier(self) -> None:
        """Orders the wave's accesses to shared memory."""
        for line in BY_VENDOR[self.target.vendor].wave_barrier:
            self._writer.statement(line)

    def ballot(self, condition: Value) -> Value:
        """An unsigned integer with a set bit for each lane in which the condition holds."""
        mask = dtypes.unsigned(self.target.wave_size)
        text = BY_VENDOR[self.target.vendor].ballot.format(mask=llvm_type(mask), condition=condition)
        return Value(self._writer, self._writer.effect(text), mask)

    def shuffle(self, value: Value, lane: Integer) -> Value:
        """The value that another lane of the wave holds."""
        vendor = BY_VENDOR[self.target.vendor]

        def move(word: Value) -> Value:
            text = vendor.shuffle.format(word=word, lane=self.constant(lane) * vendor.shuffle_lane_scale)
            return Value(self._writer, self._writer.effect(text), U32)

        return _by_words(value, move)

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """The value of the lane whose number differs from this one's by the one bit of `mask`."""

        def move(word: Value) -> Value:
            moved = exchange(word, mask)
            return self.shuffle(word, self.lane ^ mask) if moved is None else moved

        return _by_words(value, move)

    # Kernels inside a GPU kernel

    def subroutine(self, build: Callable[["KernelBuilder"], None]) -> Subroutine:
        """Builds another kernel as a function that this one can `call`. Both have blocks of BLOCK threads."""
        inner, name = KernelBuilder(self.target, caller=self), f"step{len(self._subroutines)}"
        build(inner)
        if inner.is_cooperative:
            raise BlockSizeError("the blocks of a subroutine run one after another, so none may wait")
        assert isinstance(inner._abi, SubroutineAbi)
        self._subroutines.append(
            Subroutine(name, inner.blocks, inner._function(name), inner._abi.shared_bytes)
        )
        return self._subroutines[-1]

    def call(self, subroutine: Subroutine, arguments: Sequence[Ref], block: Integer) -> None:
        """Runs one block of a subroutine."""
        operands = [*(str(argument.pointer) for argument in arguments), str(self.constant(block))]
        self._writer.statement(f"call void @{subroutine.name}({', '.join(operands)})")


def _by_words(value: Value, move: Callable[[Value], Value]) -> Value:
    """Moves a value of any type between lanes, 32 bits at a time."""
    if value.lanes > 1:
        return map_lanes(lambda part: _by_words(part, move), value)
    if value.dtype.bits == 64:
        return _by_words(value.bitcast(U32), move).bitcast(value.dtype)
    moved = move(value.bitcast(U32) if value.dtype.is_float else value.to(U32))
    return moved.bitcast(value.dtype) if value.dtype.is_float else moved.to(value.dtype)
