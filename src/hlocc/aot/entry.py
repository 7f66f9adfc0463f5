"""The functions of an ahead-of-time object. This is native code: see `native.language`."""

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    Struct,
    Words,
    address_of,
    call_int,
    load8,
    load32,
    stack,
    static,
    store8,
)
from hlocc.program.thunks import FIRST_PARAMETER
from hlocc.runtime import driver as d
from hlocc.runtime import rocm
from hlocc.runtime.executor import graphs, last_error, memory, runner, threads
from hlocc.runtime.executor import records as r

OK, BAD_ARGUMENT, OUT_OF_MEMORY, NO_DRIVER, NO_DEVICE, WRONG_DEVICE, DEVICE_FAULT = range(7)
ALIGNMENT = 16
CPUINFO_BYTES = 8192
AFFINITY_BYTES = 1024
SPACE, NEWLINE, UNDERSCORE, ZERO, ONE = b" \n_01"


class Driver(r.Gpu):
    """More of `driver.FUNCTIONS`."""

    init: int
    driver_version: int
    device_count: int
    retain_context: int
    create_stream: int
    destroy_stream: int
    free_pinned: int
    load_module: int
    unload_module: int
    get_function: int
    set_function_attribute: int


class Kernel(Struct):
    module: int
    name: int
    opt_in_bytes: int  # shared memory that CUDA must be told of


class Model(Struct):
    """The compiled program. `model.model_object` defines it."""

    plan: r.Plan  # without its machine
    sizes: Words  # of each allocation
    constant_bytes: int
    features: Words  # of the CPU, as /proc/cpuinfo has them; null-terminated
    request: Words  # a system call that must grant one of them: its number and two arguments; or null
    libraries: Words  # the driver's file names; null-terminated, and null for the CPU
    symbols: Words  # for each field of `Driver`, a function's name or null
    images: Words
    image_count: int
    kernels: int
    kernel_count: int


class Context(r.Plan):
    modules: Words
    constant_bytes: int  # that were allocated on the GPU


MODEL = static(Model)
DRIVER_WORDS = len(Driver.FIELDS)


def create(result: Words, option: int) -> int:
    """Loads the model. `option` is the number of threads, or of the GPU."""
    option = option << 32 >> 32  # a C int
    if not result:
        return BAD_ARGUMENT
    result[0] = 0
    if option < 0:
        return BAD_ARGUMENT
    tables = memory.HEAP_WORDS + MODEL.plan.graph_count + MODEL.image_count + MODEL.kernel_count
    records = Context.SIZE + r.Machine.SIZE + r.Allocator.SIZE + r.Pool.SIZE + Driver.SIZE
    context = Context(libc.calloc(1, records + libc.OPAQUE_BYTES + WORD * tables))
    if not context:
        return OUT_OF_MEMORY
    libc.memcpy(context.address, MODEL.plan.address, r.Plan.SIZE)
    machine = r.Machine(context.address + Context.SIZE)
    context.machine = machine
    machine.allocator = r.Allocator(machine.address + r.Machine.SIZE)
    machine.pool = r.Pool(machine.allocator.address + r.Allocator.SIZE)
    machine.allocator.heaps = Words(context.address + records + libc.OPAQUE_BYTES)
    machine.allocator.cache_limit = memory.LARGEST
    context.graphs = Words(address_of(machine.allocator.heaps[memory.HEAP_WORDS]))
    context.modules = Words(address_of(context.graphs[context.graph_count]))
    if MODEL.libraries:
        driver = Driver(machine.pool.address + r.Pool.SIZE)
        driver.mutex = driver.address + Driver.SIZE
        status = _bind(driver) or _open(context, driver, option) or _load(context, driver)
    else:
        machine.pool.threads = option or _usable_cpus()
        status = _check_features()
    if status:
        last_error.clear(context.machine.gpu)
        destroy(context)
    else:
        result[0] = context.address
    return status


def destroy(context: Context) -> None:
    if not context:
        return
    allocator, driver = context.machine.allocator, Driver(context.machine.gpu.address)
    threads.stop(context.machine.pool)
    if context.constant_bytes:
        memory.release(allocator, context.constants, context.constant_bytes)
    memory.trim(allocator)
    memory.discard(allocator)
    if driver:
        call_int(driver.activate, driver.context)
        call_int(driver.synchronize_stream, driver.stream)
        graphs.discard(context)
        for number in range(MODEL.image_count):
            _close(driver.unload_module, context.modules[number])
        _close(driver.free_pinned, driver.pinned)
        _close(driver.destroy_stream, driver.capture_stream)
        _close(driver.destroy_stream, driver.stream)
    libc.free(context.address)


def run(context: Context, arguments: Words, results: Words) -> int:
    return _run(context, arguments, results, False)


def run_on_device(context: Context, arguments: Words, results: Words) -> int:
    return _run(context, arguments, results, True)


def error_string(status: int) -> int:
    status = status << 32 >> 32
    if status == OK:
        return address_of(b"no error")
    if status == BAD_ARGUMENT:
        return address_of(b"bad argument: a null or misaligned pointer, or a negative number")
    if status == OUT_OF_MEMORY:
        return address_of(b"out of memory")
    if status == NO_DRIVER:
        return address_of(b"no device: libamdhip64 or libcuda is not on the loader's path, or is too old")
    if status == NO_DEVICE:
        return address_of(b"no device: the driver finds no such GPU")
    if status == WRONG_DEVICE:
        return address_of(b"wrong device: the model was compiled for another CPU or GPU")
    if status == DEVICE_FAULT:
        return address_of(b"the device reported a fault")
    return address_of(b"unknown error")


def _status(code: int) -> int:
    """The header's status for one of the runner or the driver."""
    if code == r.OUT_OF_MEMORY or code == d.ERROR_OUT_OF_MEMORY:
        return OUT_OF_MEMORY
    return DEVICE_FAULT if code else OK


def _close(function: int, handle: int) -> None:
    if handle:
        call_int(function, handle)


def _run(context: Context, arguments: Words, results: Words, is_on_device: int) -> int:
    """Runs the model. Memory that the kernels cannot use where it lies goes through a block of the allocator."""
    if not context:
        return BAD_ARGUMENT
    allocator, driver = context.machine.allocator, Driver(context.machine.gpu.address)
    first_result, count = context.first_result, context.first_result + context.result_count
    if (first_result > FIRST_PARAMETER and not arguments) or (count > first_result and not results):
        return BAD_ARGUMENT
    given, bases = Words(stack(WORD * count)), Words(stack(WORD * count))
    for n in range(FIRST_PARAMETER, count):
        given[n] = arguments[n - FIRST_PARAMETER] if n < first_result else results[n - first_result]
        if MODEL.sizes[n] and (not given[n] or (is_on_device and given[n] % ALIGNMENT)):
            return BAD_ARGUMENT
    code = call_int(driver.activate, driver.context) if driver else 0
    for n in range(FIRST_PARAMETER, count):
        bases[n] = given[n]
        if not given[n] or (not is_on_device and (driver or given[n] % ALIGNMENT)):
            bases[n] = memory.allocate(allocator, MODEL.sizes[n])
            code = code if bases[n] else r.OUT_OF_MEMORY
            if n < first_result and not code:
                code = _transfer(driver, bases[n], given[n], MODEL.sizes[n], True)
    code = code or runner.execute(context, bases)
    for n in range(FIRST_PARAMETER, count):
        if bases[n] and bases[n] != given[n]:
            if n >= first_result and not code:
                code = _transfer(driver, given[n], bases[n], MODEL.sizes[n], False)
            memory.release(allocator, bases[n], MODEL.sizes[n])
    waited = call_int(driver.synchronize_stream, driver.stream) if driver else 0
    if code or waited:
        last_error.clear(driver)
    return _status(code or waited)


def _transfer(driver: Driver, destination: int, source: int, size: int, is_upload: int) -> int:
    if driver and size:
        copy = driver.copy_to_device if is_upload else driver.copy_to_host
        return call_int(copy, destination, source, size, driver.stream)
    if size:
        libc.memcpy(destination, source, size)
    return 0


def _open_library(flags: int) -> int:
    library, number = 0, 0
    while MODEL.libraries[number] and not library:
        library = libc.dlopen(MODEL.libraries[number], flags)
        number += 1
    return library


def _bind(driver: Driver) -> int:
    """Prefers the runtime that the process already has, since the caller's pointers come from that."""
    library = _open_library(libc.RTLD_NOW | libc.RTLD_NOLOAD) or _open_library(libc.RTLD_NOW)
    fields = Words(driver.address)
    for field in range(DRIVER_WORDS):
        if MODEL.symbols[field]:
            fields[field] = libc.dlsym(library, MODEL.symbols[field]) if library else 0
            if not fields[field]:
                return NO_DRIVER
    return OK


def _open(context: Context, driver: Driver, ordinal: int) -> int:
    count = stack(WORD)
    if call_int(driver.init, 0) or call_int(driver.device_count, count) or ordinal >= load32(count):
        return NO_DEVICE
    driver.context, driver.is_hip = ordinal, not driver.retain_context
    if not _uses_graphs(driver):
        context.graph_count = 0
    if driver.retain_context and call_int(driver.retain_context, address_of(driver.context), ordinal):
        return NO_DEVICE
    context.machine.gpu, context.machine.allocator.gpu = driver, driver
    return _status(
        call_int(driver.activate, driver.context)
        or call_int(driver.create_stream, address_of(driver.stream), d.STREAM_NON_BLOCKING)
        or call_int(driver.create_stream, address_of(driver.capture_stream), d.STREAM_NON_BLOCKING)
        or call_int(driver.allocate_pinned, address_of(driver.pinned), WORD, 0)
    )


def _uses_graphs(driver: Driver) -> int:
    """The counterpart of `gpu.uses_graphs`."""
    setting, version = libc.getenv(address_of(b"HLOCC_GRAPHS")), stack(WORD)
    if setting and (load8(setting) == ZERO or load8(setting) == ONE):
        return load8(setting) == ONE
    if not driver.is_hip:
        return True
    return (
        not call_int(driver.driver_version, version) and load32(version) >= rocm.FIRST_HIP_WITH_SOUND_GRAPHS
    )


def _load(context: Context, driver: Driver) -> int:
    for number in range(MODEL.image_count):
        code = call_int(driver.load_module, address_of(context.modules[number]), MODEL.images[number])
        if code:
            context.modules[number] = 0
            return OUT_OF_MEMORY if code == d.ERROR_OUT_OF_MEMORY else WRONG_DEVICE
    context.functions = Words(address_of(context.modules[MODEL.image_count]))
    for number in range(MODEL.kernel_count):
        kernel, function = Kernel(MODEL.kernels + number * Kernel.SIZE), address_of(context.functions[number])
        if call_int(driver.get_function, function, context.modules[kernel.module], kernel.name):
            return WRONG_DEVICE
        if kernel.opt_in_bytes and call_int(
            driver.set_function_attribute,
            context.functions[number],
            d.CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
            kernel.opt_in_bytes,
        ):
            return WRONG_DEVICE
    context.constants = memory.allocate(context.machine.allocator, MODEL.constant_bytes)
    if not context.constants:
        return OUT_OF_MEMORY
    context.constant_bytes = max(MODEL.constant_bytes, 1)
    return _status(_transfer(driver, context.constants, MODEL.plan.constants, MODEL.constant_bytes, True))


def _usable_cpus() -> int:
    mask, count = stack(AFFINITY_BYTES), 0
    if not libc.sched_getaffinity(0, AFFINITY_BYTES, mask):
        for bit in range(8 * AFFINITY_BYTES):
            count += load8(mask + bit // 8) >> bit % 8 & 1
    return max(count, 1)


def _check_features() -> int:
    """Checks the CPU's features, since an instruction that it lacks would kill the process."""
    if MODEL.request and libc.syscall(MODEL.request[0], MODEL.request[1], MODEL.request[2]):
        return WRONG_DEVICE
    text, file = stack(CPUINFO_BYTES + 1), libc.fopen(address_of(b"/proc/cpuinfo"), address_of(b"r"))
    if not file:
        return OK
    kept = 0
    for index in range(libc.fread(text, 1, CPUINFO_BYTES, file)):
        letter = load8(text + index)
        store8(text + kept, SPACE if letter == NEWLINE else letter)
        kept += letter != UNDERSCORE
    store8(text + kept, 0)
    libc.fclose(file)
    number = 0
    while MODEL.features[number]:
        if not libc.strstr(text, MODEL.features[number]):
            return WRONG_DEVICE
        number += 1
    return OK
