"""The process that workers are forked from.

It imports the compilers once and has a single thread, so a new worker is safe to fork and ready in a few
milliseconds. In a pause it forks spares, which rehearse, so that their first job is as quick as any other.
When the user's process ends, for any reason, it kills its workers and removes their files.
"""

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from hlocc.errors import Error, ToolchainError
from hlocc.toolchain import binaries, jobs
from hlocc.toolchain.messages import new_channel, receive, send

_IDLE_MILLISECONDS = 1000  # a short-lived process never waits so long, and so loads only what it needs


class _Child(NamedTuple):
    """A process that becomes a worker once it gets a folder, a socket and a log through `handover`."""

    pid: int
    handover: socket.socket
    rehearsal_folder: str


class _Children:
    """The workers, and the spares that have been forked ahead of need."""

    def __init__(self, control: socket.socket, loads: list[jobs.Load]) -> None:
        self._control, self._loads = control, loads
        self._workers: dict[str, int] = {}
        self._spares: list[_Child] = []

    def add_spare(self, rehearse: jobs.Load) -> None:
        gc.freeze()
        self._spares.append(self._fork(rehearse))

    def employ(self, folder: str, descriptors: list[int]) -> None:
        """Takes a spare that has finished its rehearsal, or else a new child."""
        if child := next((spare for spare in self._spares if _has_rehearsed(spare)), None):
            self._spares.remove(child)
        child = child or self._fork(None)
        self._workers[folder] = child.pid
        with child.handover, contextlib.suppress(OSError):  # the worker's socket will tell
            send(child.handover, folder)
            socket.send_fds(child.handover, [b"."], descriptors)

    def kill(self, folder: str) -> int:
        return _kill(self._workers.pop(folder), folder)

    def kill_all(self) -> None:
        for folder in list(self._workers):
            self.kill(folder)
        for spare in self._spares:
            _kill(spare.pid, spare.rehearsal_folder)

    def _fork(self, rehearse: jobs.Load | None) -> _Child:
        (ours, theirs), folder = new_channel(), jobs.new_job_folder()
        if not (pid := os.fork()):
            for end in (self._control, ours, *(spare.handover for spare in self._spares)):
                end.close()
            _live(theirs, folder, rehearse, self._loads)
        theirs.close()
        with contextlib.suppress(OSError):
            os.setpgid(pid, 0)  # so that a kill reaches its assembler too
        return _Child(pid, ours, folder)


def serve(descriptor: int) -> NoReturn:
    """Answers the pool's requests until it is gone.

    Takes ("fork", folder), followed by the worker's socket and log, and ("kill", folder).
    """
    socket.setdefaulttimeout(None)  # a sitecustomize module may have set one
    control = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    loads: list[jobs.Load] = []
    children = _Children(control, loads)
    with contextlib.suppress(EOFError, ConnectionError):
        spare_count, *setup = receive(control)
        jobs.preload(*setup)
        loads += jobs.later_loads(*setup)
        spares: list[jobs.Load] = [partial(children.add_spare, partial(jobs.rehearse, *setup))] * spare_count
        gc.freeze()  # or a worker's first collection would copy every page
        while True:
            request, folder = _receive_after_chores(control, loads, spares)
            if request == "kill":
                send(control, children.kill(folder))
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if len(descriptors) != 2:
                break
            children.employ(folder, descriptors)
            for passed in descriptors:
                os.close(passed)
    children.kill_all()
    os._exit(0)


def _receive_after_chores(channel: socket.socket, *lists: list[jobs.Load]) -> Any:
    """The next message. If it is long in coming, chores are done meanwhile, and are taken off their lists."""
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    if any(lists) and not poll.poll(_IDLE_MILLISECONDS):
        for chores in lists:
            while chores and not poll.poll(0):
                with contextlib.suppress(Exception):  # it fails again in the job that needs it
                    chores.pop()()
        gc.freeze()
    return receive(channel)


def _kill(pid: int, folder: str) -> int:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    shutil.rmtree(folder, ignore_errors=True)
    return status


def _has_rehearsed(spare: _Child) -> bool:
    with contextlib.suppress(OSError):
        return bool(spare.handover.recv(1, socket.MSG_DONTWAIT))
    return False


def _live(
    handover: socket.socket, folder: str, rehearse: jobs.Load | None, loads: list[jobs.Load]
) -> NoReturn:
    try:
        with handover:
            if rehearse:
                _run(folder, rehearse)
                binaries.renew_assembler()
                handover.send(b".")
            folder = receive(handover)
            _, (descriptor, log), _, _ = socket.recv_fds(handover, 1, 2)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _work(socket.socket(fileno=descriptor), folder, loads)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _work(channel: socket.socket, folder: str, loads: list[jobs.Load]) -> None:
    """Answers each (function, arguments)."""
    while True:
        function, arguments = _receive_after_chores(channel, loads)
        send(channel, _run(folder, function, *arguments))
        binaries.renew_assembler()


def _run(folder: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A job's result, or the error to raise."""
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    try:
        return function(*arguments)
    except Error as error:
        return error
    except OSError as error:
        return ToolchainError(str(error))
    except Exception:
        return ToolchainError(traceback.format_exc(limit=-6).strip())
    finally:
        shutil.rmtree(folder, ignore_errors=True)
