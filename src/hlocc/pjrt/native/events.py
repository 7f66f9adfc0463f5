"""PJRT_Event. Work on the CPU or the emulator is done when its call returns. For a GPU, one thread waits for
the stream and runs JAX's callbacks."""
# mypy: disable-error-code="empty-body"

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    CInt,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    call,
    call_int,
    extern,
    stack,
)
from hlocc.pjrt import protocol
from hlocc.pjrt.native.errors import new_error
from hlocc.pjrt.native.python import is_finalizing
from hlocc.pjrt.native.records import STATE, Device, Event, Waiter
from hlocc.runtime.executor import last_error

MESSAGE_BYTES = 256


@extern
def snprintf(text: int, size: int, template: int, cause: int, status: int) -> CInt: ...


def take_ticket(device: Device) -> int:
    """The ticket for work that has just been queued."""
    return atomic_add(device.issued, 1) + 1 if device.machine.gpu and not device.is_emulated else 0


def new_event(device: Device, ticket: int) -> int:
    if device and ticket <= atomic_load(device.completed) and not device.fault:
        return STATE.ready
    event = Event(libc.calloc(1, Event.SIZE))
    event.device, event.ticket = device, ticket
    return event.address


def interrupted() -> int:
    return new_error(
        protocol.CANCELLED, address_of(b"the run that was to compute this array was interrupted")
    )


def driver_error(device: Device, status: int) -> int:
    cause, text = Words(stack(WORD)), stack(MESSAGE_BYTES)
    last_error.clear(device.machine.gpu)
    if device.machine.gpu.is_hip:
        cause[0] = call(device.describe_error, status)
    elif call_int(device.describe_error, status, cause):
        cause[0] = address_of(b"unknown error")
    snprintf(
        text, MESSAGE_BYTES, address_of(b"work queued on the GPU failed: %s (error %d)"), cause[0], status
    )
    return new_error(protocol.INTERNAL, text)


def event_destroy(args: protocol.Event_Destroy) -> None:
    if args.event != STATE.ready:
        libc.free(args.event)


def event_isready(args: protocol.Event_IsReady) -> None:
    event = Event(args.event)
    args.is_ready = _is_done(event)
    if not args.is_ready:
        _watch(event, Waiter(0))


def event_error(args: protocol.Event_Error) -> int:
    event = Event(args.event)
    if event.address == STATE.ready:
        return 0
    return _outcome(event.device) if event.device else interrupted()


def event_await(args: protocol.Event_Await) -> int:
    event = Event(args.event)
    if not _is_done(event):
        _synchronize(event.device)
    return event_error(args)


def event_onready(args: protocol.Event_OnReady) -> None:
    event = Event(args.event)
    if _is_done(event):
        call(args.callback, event_error(args), args.user_arg)
        return
    waiter = Waiter(libc.calloc(1, Waiter.SIZE))
    waiter.callback, waiter.user_arg = args.callback, args.user_arg
    _watch(event, waiter)


def _is_done(event: Event) -> int:
    return not event.device or event.ticket <= atomic_load(event.device.completed)


def _outcome(device: Device) -> int:
    return driver_error(device, device.fault) if device.fault else 0


def _synchronize(device: Device) -> None:
    gpu, ticket = device.machine.gpu, atomic_load(device.issued)
    status = call_int(gpu.activate, gpu.context) or call_int(gpu.synchronize_stream, gpu.stream)
    libc.pthread_mutex_lock(device.mutex)
    device.fault = device.fault or status
    device.completed = max(device.completed, ticket)
    libc.pthread_mutex_unlock(device.mutex)


def _watch(event: Event, waiter: Waiter) -> None:
    device = event.device
    libc.pthread_mutex_lock(device.mutex)
    if waiter:
        waiter.next, device.waiters = device.waiters, waiter
    device.wanted = max(device.wanted, event.ticket)
    if not device.thread:
        libc.pthread_create(address_of(device.thread), 0, address_of(_watch_forever), device.address)
    libc.pthread_mutex_unlock(device.mutex)
    libc.pthread_cond_broadcast(device.wakeup)


def _watch_forever(device: Device) -> None:
    while True:
        libc.pthread_mutex_lock(device.mutex)
        while not device.waiters and device.wanted <= device.completed:
            libc.pthread_cond_wait(device.wakeup, device.mutex)
        waiter, is_behind = device.waiters, device.wanted > device.completed
        device.waiters = Waiter(0)
        libc.pthread_mutex_unlock(device.mutex)
        if is_behind:
            _synchronize(device)
        while waiter and not is_finalizing():
            call(waiter.callback, _outcome(device), waiter.user_arg)
            following = waiter.next
            libc.free(waiter.address)
            waiter = following
