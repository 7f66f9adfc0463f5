"""Compiles and loads programs, and answers JAX's questions about them."""

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

import hlocc
from hlocc import config, driver, frontend, toolchain
from hlocc.errors import Error, UnsupportedError, UsageError
from hlocc.ir import Module, Shape
from hlocc.ir.sharding import Tiling
from hlocc.native.language import Words
from hlocc.pjrt import bridge, callbacks, partitioning, programs, protocol
from hlocc.pjrt.client import Client
from hlocc.pjrt.costs import costs
from hlocc.pjrt.native import errors, execution, records
from hlocc.pjrt.placement import MemoryKinds, to_xla
from hlocc.program.thunks import Program, Thunk
from hlocc.runtime import collectives
from hlocc.runtime.executor.records import Plan
from hlocc.runtime.loaded import LoadedProgram
from hlocc.xla_flags import PER_PROGRAM_FLAGS

_NOT_THE_USERS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (hlocc, jax))


def _warn(message: str) -> None:
    try:
        warnings.warn(message, skip_file_prefixes=_NOT_THE_USERS)
    except UserWarning:  # the user has made warnings errors
        raise UnsupportedError(message) from None


class Executable(bridge.Storage):
    """Serves as both PJRT_LoadedExecutable and PJRT_Executable."""

    def __init__(self, client: Client, bytecode: bytes, options: bytes) -> None:
        super().__init__()
        self._client, self.bytecode, self.options = client, bytecode, options
        assignment = programs.read_assignment(options)
        numbers = [number for replica in assignment.devices for number in replica]
        if max(numbers) >= len(client.records):
            raise UsageError(f"the program needs device {max(numbers)}, and there are {len(client.records)}")
        replicas, partitions = len(assignment.devices), len(assignment.devices[0])
        overrides = programs.read_compiler_options(options)
        if ignored := sorted(overrides.keys() - PER_PROGRAM_FLAGS):
            _warn(f"hlocc ignores these compiler_options: {', '.join(ignored)}")
        honoured = {name: value for name, value in overrides.items() if name in PER_PROGRAM_FLAGS}
        self._options = driver.resolve_options(client.target, xla_overrides=honoured)
        self._propagates_to = programs.read_propagation(options)
        self._is_sharded = partitions > 1
        kinds, program = self._compile()
        if any(program.dynamic_axes):
            raise UnsupportedError("JAX cannot pass or receive arrays with bounded dynamic shapes")
        parameter_kinds = self._kinds(kinds.parameters, len(program.parameters))
        result_kinds = self._kinds(kinds.results, len(program.results))
        parameter_tilings, result_tilings = program.tilings or (None, None)
        self.program, self.members = program, client.job.team(tuple(numbers))
        numbers = [numbers[member.rank] for member in self.members]  # only this process's own, from here on
        self.loaded = self._load(program, numbers)
        self._records = [
            self._describe(one, number, result_kinds) for one, number in zip(self.loaded, numbers)
        ]
        self.record = records.Executable.new(
            loaded=Words(self.words(self._records)), device_count=len(numbers)
        )
        places = [divmod(member.rank, partitions) for member in self.members]
        self.record.answers = self.answers(
            LoadedExecutable_GetExecutable=self.record.address,
            LoadedExecutable_AddressableDevices=client.listed(numbers),
            LoadedExecutable_AddressableDeviceLogicalIds=(self.words(sum(places, ()), "i"), len(places)),
            LoadedExecutable_GetDeviceAssignment=self.owned_text(assignment.serialized),
            Executable_NumReplicas=replicas,
            Executable_NumPartitions=partitions,
            Executable_GetCompileOptions=self.owned_text(options),
            Executable_Fingerprint=self.text(toolchain.cache_key(bytecode, options)),
            Executable_ParameterShardings=self._shardings(parameter_tilings),
            Executable_OutputShardings=self._shardings(result_tilings),
            Executable_ParameterMemoryKinds=self.texts([kind.encode() for kind in parameter_kinds]),
            Executable_OutputMemoryKinds=self.texts([kind.encode() for kind in result_kinds]),
            **self._properties(program),
        )

    def _compile(self) -> tuple[MemoryKinds, Program]:
        """Compiles without source locations, which double the text to print and parse, unless NaNs are sought."""
        target = self._client.target
        text, kinds = programs.read_program(
            self.bytecode, with_locations=config.FIND_NAN.get(), vendor=target.vendor
        )
        text, self.callbacks = callbacks.bind(text)
        if target.is_gpu and '_xla_compute_type = "host"' in text:
            _warn("hlocc ignores compute_on('device_host'): the work stays on the GPU")
        # Such a program is partitioned here and once, since that runs the user's functions.
        self.partitioned: Module | None = None
        try:
            if partitioning.calls_python(text):
                self.partitioned = partitioning.read_partitioned(text, self._propagates_to)
                return kinds, driver.compile_module(self.partitioned, target, self._options)
            return kinds, driver.compile_source(
                text, target, self._options, partition=self._is_sharded, propagates_to=self._propagates_to
            )
        except Error as error:
            error.args = (programs.with_source_lines(str(error), self.bytecode),)
            raise

    def _load(self, program: Program, numbers: Sequence[int]) -> list[LoadedProgram]:
        def load(position: int) -> LoadedProgram:
            functions = [callback.on_device(self.members[position].rank) for callback in self.callbacks]
            device = self._client.by_number[numbers[position]]
            return LoadedProgram(program, device, callbacks=functions, member=self.members[position])

        # Several load side by side, since GPUs wait for each other as they join a communicator.
        return [load(0)] if len(numbers) == 1 else collectives.run_together(self.members, load)

    def _describe(self, loaded: LoadedProgram, number: int, result_kinds: Sequence[str]) -> int:
        @functools.cache
        def empty_buffer(shape: Shape, kind: str) -> int:
            fields = {"type": protocol.TYPE_CODES[shape.dtype], "rank": shape.rank, "size": shape.nbytes}
            fields["memory"] = self._client.memories[number][kind]
            return self.words([*(fields.get(name, 0) for name in records.Buffer.FIELDS), *shape.dims])

        program = loaded.program
        record = records.Loaded.new(
            plan=loaded.plan,
            device=self._client.records[number],
            parameter_count=len(program.parameters),
            parameter_sizes=self.words(shape.nbytes for shape in program.parameters),
            results=self.words(map(empty_buffer, program.results, result_kinds)),
        )
        return self.keep(record)

    def use_plans(self, plans: Sequence[Plan]) -> None:
        """From the next call on, each device runs its plan of these."""
        for address, plan in zip(self._records, plans, strict=True):
            records.Loaded(address).plan = plan

    @functools.cached_property
    def located_thunks(self) -> tuple[Thunk, ...]:
        """The thunks with the user's names and lines, for which the passes run again. No kernel is compiled."""
        target = self._client.target
        text, _ = programs.read_program(self.bytecode, with_locations=True, vendor=target.vendor)
        module = self.partitioned or driver.read_module(
            frontend.Source(callbacks.bind(text)[0], "<text>"),
            partition=self._is_sharded,
            propagates_to=self._propagates_to,
        )
        return driver.Compilation(module, target, self._options).assignment.thunks

    @functools.cached_property
    def cost_properties(self) -> tuple[int, int]:
        program, client = self.program, self._client
        text, _ = programs.read_program(self.bytecode, with_locations=False)
        module = self.partitioned or frontend.read(
            text, partition=program.partitions > 1, propagates_to=self._propagates_to
        )
        found = costs(module, program, client.target, self._options)
        words: list[int] = []
        for name, value in found.items():
            [bits] = struct.unpack("I", struct.pack("f", value))
            words += [protocol.NamedValue.SIZE, 0, *self.text(name), protocol.FLOAT_VALUE, bits, 1]
        return len(found), self.words(words)

    def _kinds(self, kinds: list[str | None] | None, count: int) -> list[str]:
        known = self._client.memory_kinds
        return [kind if kind and kind in known else known[0] for kind in kinds or [None] * count]

    def _shardings(self, tilings: Sequence[Tiling] | None) -> tuple[int, int, int]:
        return self.texts([to_xla(x).SerializeToString() for x in tilings]) if tilings else (0, 0, 0)

    def _layouts(self, shapes: Sequence[Shape]) -> tuple[int, int]:
        if any(shape.rank > records.MAX_RANK for shape in shapes):
            raise UnsupportedError(f"an array may have at most {records.MAX_RANK} dimensions")
        return len(shapes), self.words(self._client.layouts[shape.rank] for shape in shapes)

    def _properties(self, program: Program) -> dict[str, Any]:
        parameters, results = program.parameters, program.results
        code = sum(map(len, {kernel.binary for kernel in program.kernels}))
        arguments, outputs = (sum(shape.nbytes for shape in shapes) for shapes in (parameters, results))
        aliases = sum(results[result].nbytes for result in program.donations.values())
        total = arguments + outputs - aliases + program.temp_bytes + len(program.constants)
        return {
            "Executable_Name": self.text(program.name),
            "Executable_NumOutputs": len(results),
            "Executable_OutputElementTypes": (
                self.words((protocol.TYPE_CODES[shape.dtype] for shape in results), "i"),
                len(results),
            ),
            "Executable_OutputDimensions": (
                len(results),
                self.words(size for shape in results for size in shape.dims),
                self.words(shape.rank for shape in results),
            ),
            "Executable_GetParameterLayouts": self._layouts(parameters),
            "Executable_GetOutputLayouts": self._layouts(results),
            "Executable_SizeOfGeneratedCodeInBytes": code,
            "Executable_GetCompiledMemoryStats": (
                *(code, arguments, outputs, aliases, program.temp_bytes),
                *(0, 0, 0, 0, 0),  # the same five, for memory of the host
                *(total, total, total, 0, total),
            ),
        }


class _RunFailed(Exception):
    """Stops the other devices."""


class Executables:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._live: dict[int, Executable] = {}
        self._observer: Callable[[Executable], None] | None = None

    def observe(self, observer: Callable[[Executable], None] | None) -> None:
        """Calls `observer` with each executable that is loaded now, and with each new one until it is replaced."""
        self._observer = observer
        if observer:
            for executable in list(self._live.values()):
                observer(executable)

    def _add(self, bytecode: bytes, options: bytes) -> int:
        executable = Executable(self._client, bytecode, options)
        self._live[executable.record.address] = executable
        if observer := self._observer:
            observer(executable)
        return executable.record.address

    def client_compile(self, args: protocol.Client_Compile) -> None:
        program = protocol.Program(args.program)
        if ctypes.string_at(program.format, program.format_size) != b"mlir":
            raise UnsupportedError("the plugin takes StableHLO, not a serialized HLO module")
        options = ctypes.string_at(args.options, args.options_size)
        args.executable = self._add(ctypes.string_at(program.code, program.size), options)

    def loadedexecutable_destroy(self, args: protocol.LoadedExecutable_Destroy) -> None:
        self._live.pop(args.executable, None)
        for device in self._client.devices:
            device.collect()  # its constants

    def executable_optimizedprogram(self, args: protocol.Executable_OptimizedProgram) -> None:
        """The program as JAX gave it: hlocc's optimized form has ops that XLA cannot print."""
        executable, program = self._live[args.executable], protocol.Program(args.program)
        program.format, program.format_size = executable.text(b"mlir")
        code = programs.without_shardy(executable.bytecode)
        program.size = len(code)
        if program.code:
            ctypes.memmove(program.code, code, program.size)

    def executable_getcostanalysis(self, args: protocol.Executable_GetCostAnalysis) -> None:
        args.count, args.properties = self._live[args.executable].cost_properties

    def executable_serialize(self, args: protocol.Executable_Serialize) -> None:
        """Serializes the source and options. Loading them finds the code in hlocc's own cache."""
        executable = self._live[args.executable]
        if executable.callbacks or executable.partitioned:
            raise UnsupportedError("a program that calls back into Python cannot be serialized")
        data = len(executable.options).to_bytes(8, "little") + executable.options + executable.bytecode
        args.text, args.size, args.owner, args.deleter = executable.owned_text(data)

    def executable_deserializeandload(self, args: protocol.Executable_DeserializeAndLoad) -> None:
        data = ctypes.string_at(args.text, args.size)
        end = 8 + int.from_bytes(data[:8], "little")
        options = ctypes.string_at(args.options, args.options_size) if args.options else data[8:end]
        args.executable = self._add(data[end:], options)

    def loadedexecutable_execute(self, args: protocol.LoadedExecutable_Execute) -> int:
        """Runs a program for several devices. Either all give outputs or none does."""
        failures: list[int] = []
        finished: list[int] = []

        def run(position: int) -> None:
            if error := bridge.native(execution.run, False)(args.address, position):
                failures.append(error)
                raise _RunFailed
            finished.append(position)

        try:
            with self._client.several_devices:
                collectives.run_together(self._live[args.executable].members, run)
        except BaseException as error:
            for position in finished:
                bridge.native(execution.withdraw)(args.address, position)
            first = failures.pop(0) if isinstance(error, _RunFailed) else 0  # the rest followed from it
            for failure in failures:
                bridge.native(errors.discard)(failure)
            if not first:
                raise
            return first
        return 0

    def explain(self, failure: records.Failure) -> BaseException:
        executable = self._live[failure.executable]
        error = executable.loaded[failure.position].error(failure.status)
        if len(executable.members) == 1:  # which ran without `run_together`
            executable.members[0].note_failure()
        return error
