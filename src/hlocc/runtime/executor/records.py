"""The data that Python, or an ahead-of-time object, hands to the native runner."""

from hlocc.native.language import Struct, Words

# A status is 0, one of these, or a positive error code of HIP or CUDA.
OUT_OF_MEMORY = -1
PYTHON_ERROR = -2


class Looping(Struct):
    """`driver.LOOP_FUNCTIONS`, and the kernel that tells a graph whether to go on."""

    create_graph: int
    create_condition: int
    add_node: int
    capture_into: int
    decide: int


class Staging(Struct):
    """The ring of pinned memory that `uploads` copies through."""

    mutex: int
    slots: Words
    events: Words  # for each slot, the end of its last copy
    current: int
    used: int  # bytes of the current slot


class Gpu(Struct):
    """Each field before `context` holds the function that `driver.FUNCTIONS` has under its name, if any."""

    allocate: int
    free: int
    allocate_pinned: int
    copy_to_device: int
    copy_to_host: int
    copy_on_device: int
    launch: int
    launch_cooperatively: int
    synchronize_stream: int
    create_event: int
    record_event: int
    synchronize_event: int
    take_last_error: int
    begin_capture: int
    end_capture: int
    instantiate_graph: int
    update_graph: int
    launch_graph: int
    destroy_graph: int
    destroy_executable_graph: int
    wait_for_event: int
    set_capture_dependencies: int
    encode_tensor_map: int
    context: int
    activate: int  # makes `context` current on this thread
    stream: int
    capture_stream: int
    marks: Words  # a ring of events, each for the step before one of a capture's last BRANCH commands
    mark_count: int  # the BRANCH commands of this capture so far
    pinned: int  # host memory for reading a predicate
    is_hip: int
    staging: Staging  # or null
    looping: Looping  # or null
    mutex: int  # held by the thread that is queueing a program
    owner: int


class Allocator(Struct):
    gpu: Gpu  # null for host memory
    is_exact: int  # neither round sizes nor cache blocks, so that a sanitizer sees true bounds
    cache_limit: int  # the bytes that may stay cached when a request finds no block
    lock: int
    heaps: Words  # a `memory.Heap` for each size class
    claims: Words  # a hash table of the blocks that programs want back, or null
    cached: int
    in_use: int
    peak: int
    allocations: int  # so far
    largest: int


class Pool(Struct):
    threads: int  # counting the caller's
    is_busy: int
    is_stopping: int
    shares: int  # a `threads.Share` for each thread, once they have started
    mutex: int
    wakeup: int
    sleepers: int
    # The job.
    function: int
    arguments: int
    tasks: int
    participants: int
    unfinished: int


class Machine(Struct):
    """One device."""

    allocator: Allocator
    gpu: Gpu
    pool: Pool
    # The functions of `cpython`, or null.
    check_signals: int
    call_object: int
    raise_held: int


class Plan(Struct):
    """One loaded program. Its runs get `bases`, the address of each allocation as `program.thunks` numbers."""

    machine: Machine
    code: Words
    length: int
    functions: Words  # the kernels' addresses or handles, then the Python objects to call
    graphs: Words  # a lazily made `graphs.Cache` for each GRAPH command
    graph_count: int  # 0 turns graphs off
    replays: int  # how many graphs it has launched
    constants: int
    temp_bytes: int
    first_result: int
    result_count: int
    result_sizes: Words
    donors: Words  # for each result, the allocation whose value it starts with, or 0
    recent_blocks: Words  # the last two addresses of each result, then of the scratch; or null


# The code is a list of commands, which may nest. An operand is two words: an allocation and an offset in it,
# IMMEDIATE and a value, or TENSOR_MAP and how many words after the command's last operand its record lies.
TASKS, LAUNCH, COPY, CALL, REPEAT, WHILE, SWITCH, GRAPH, BRANCH, STAMP, COOPERATIVE_LAUNCH = range(11)
IMMEDIATE, TENSOR_MAP = -1, -2
BRANCH_WINDOW = 8  # steps of a graph that may run at once
MARKS = 2 * BRANCH_WINDOW


class Command(Struct):
    kind: int
    length: int  # in words, with all that follows the record and belongs to it


class Invoke(Command):
    """TASKS runs a CPU kernel, either LAUNCH a GPU kernel and CALL a Python object. `count` operands follow."""

    function: int
    count: int
    grid_x: int
    grid_y: int
    grid_z: int
    block: int
    lds_bytes: int


class TensorMap(Struct):
    """What `cuTensorMapEncodeTiled` takes. Dims, strides, box and element strides follow, each in `rank` words."""

    allocation: int
    offset: int
    element: int
    rank: int
    swizzle: int


class Copy(Command):
    """The source and the destination follow."""

    size: int


class Repeat(Command):
    """The body follows."""

    times: int


class Choice(Command):
    """WHILE repeats the body that follows. SWITCH picks one of the `count` commands that follow."""

    allocation: int
    offset: int
    size: int
    count: int


class Graph(Command):
    """The `count` allocations that the body uses follow, then the body, which may hold graphs of its parts.

    The graph of a whole WHILE body may go on to further iterations while the predicate holds.
    """

    number: int
    is_iteration: int
    predicate_allocation: int
    predicate_offset: int
    count: int


class Branch(Command):
    """In a capture, makes the next step wait for just `count` earlier ones. How far back they are follows."""

    count: int


class Stamp(Command):
    """Adds the time to a `stamps.Log`."""

    log: int
    step: int


class Run(Struct):
    """The state of one execution."""

    plan: Plan
    bases: Words
    stream: int
    is_capturing: int
    countdown: int  # commands until the next look at the clock
    next_signal_check: int
    error_type: int
    error: int
    traceback: int
