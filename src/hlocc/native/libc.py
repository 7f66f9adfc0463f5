"""The functions of the C library that native code calls."""
# mypy: disable-error-code="empty-body"

from hlocc.native.language import CInt, extern

OPAQUE_BYTES = 64  # holds a pthread_mutex_t, pthread_cond_t or pthread_attr_t. Zeros initialize the first two
CLOCK_MONOTONIC = 1
RTLD_NOW = 2
RTLD_NOLOAD = 4
MADV_HUGEPAGE = 14


@extern
def calloc(count: int, size: int) -> int: ...


@extern
def realloc(memory: int, size: int) -> int: ...


@extern
def posix_memalign(result: int, alignment: int, size: int) -> CInt: ...


@extern
def free(memory: int) -> None: ...


@extern
def madvise(memory: int, size: int, advice: int) -> CInt: ...


@extern
def memcpy(destination: int, source: int, size: int) -> int: ...


@extern
def memset(memory: int, byte: int, size: int) -> int: ...


@extern
def memcmp(left: int, right: int, size: int) -> CInt: ...


@extern
def clock_gettime(clock: int, result: int) -> CInt: ...


@extern
def sched_yield() -> CInt: ...


@extern
def sched_getaffinity(process: int, size: int, mask: int) -> CInt: ...


@extern
def syscall(number: int, first: int, second: int) -> int: ...


@extern
def getenv(name: int) -> int: ...


@extern
def dlopen(path: int, flags: int) -> int: ...


@extern
def dlsym(library: int, name: int) -> int: ...


@extern
def pthread_self() -> int: ...


@extern
def pthread_attr_init(attributes: int) -> CInt: ...


@extern
def pthread_attr_setstacksize(attributes: int, size: int) -> CInt: ...


@extern
def pthread_attr_destroy(attributes: int) -> CInt: ...


@extern
def pthread_create(result: int, attributes: int, function: int, argument: int) -> CInt: ...


@extern
def pthread_join(thread: int, result: int) -> CInt: ...


@extern
def pthread_mutex_lock(mutex: int) -> CInt: ...


@extern
def pthread_mutex_unlock(mutex: int) -> CInt: ...


@extern
def pthread_cond_wait(condition: int, mutex: int) -> CInt: ...


@extern
def pthread_cond_broadcast(condition: int) -> CInt: ...


@extern
def fopen(path: int, mode: int) -> int: ...


@extern
def fread(memory: int, size: int, count: int, file: int) -> int: ...


@extern
def fclose(file: int) -> CInt: ...


@extern
def strstr(text: int, part: int) -> int: ...
