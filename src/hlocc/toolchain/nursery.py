"""The process that workers are forked from.

It imports the compilers once and has a single thread, so a new worker is safe to fork and ready in a few
milliseconds. When the user's process ends, for any reason, it kills its workers and removes their files.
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
from typing import Any, NoReturn

from hlocc.errors import Error, ToolchainError
from hlocc.toolchain import jobs
from hlocc.toolchain.messages import receive, send

_IDLE_MILLISECONDS = 1000  # a short-lived process never waits so long, and so loads only what it needs


def serve(descriptor: int) -> NoReturn:
    """Answers the pool's requests until it is gone.

    Takes ("fork", folder), followed by the worker's socket and log, and ("kill", folder).
    """
    socket.setdefaulttimeout(None)  # a sitecustomize module may have set one
    control = socket.socket(fileno=descriptor)
    workers: dict[str, int] = {}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(EOFError, ConnectionError):
        setup = receive(control)
        jobs.preload(*setup)
        chores = jobs.later_loads(*setup)
        gc.freeze()  # or a worker's first collection would copy every page
        while True:
            request, folder = _receive_after_chores(control, chores)
            if request == "kill":
                send(control, _kill(workers.pop(folder), folder))
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if len(descriptors) != 2:
                break
            workers[folder] = os.fork()
            if not workers[folder]:
                control.close()
                _work(folder, chores, *descriptors)
            with contextlib.suppress(OSError):
                os.setpgid(workers[folder], 0)  # so that a kill reaches its assembler too
            for passed in descriptors:
                os.close(passed)
    for folder, pid in workers.items():
        _kill(pid, folder)
    os._exit(0)


def _receive_after_chores(channel: socket.socket, chores: list[jobs.Load]) -> Any:
    """The next message. If it is long in coming, chores are done meanwhile, and are taken off the list."""
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    if chores and not poll.poll(_IDLE_MILLISECONDS):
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


def _work(folder: str, chores: list[jobs.Load], descriptor: int, log: int) -> NoReturn:
    """Answers each (function, arguments) with its result, or with the error to raise."""
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        channel = socket.socket(fileno=descriptor)
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        while True:
            function, arguments = _receive_after_chores(channel, chores)
            try:
                answer = function(*arguments)
            except Error as error:
                answer = error
            except OSError as error:
                answer = ToolchainError(str(error))
            except Exception:
                answer = ToolchainError(traceback.format_exc(limit=-6).strip())
            shutil.rmtree(folder, ignore_errors=True)
            send(channel, answer)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
