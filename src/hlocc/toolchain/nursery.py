"""The process that workers are forked from.

It imports the compilers once and has a single thread, so a new worker is safe to fork and ready in a few
milliseconds. When the user's process ends, for any reason, it kills its workers and removes their files.
"""

import contextlib
import gc
import os
import shutil
import signal
import socket
import tempfile
import traceback
from typing import NoReturn

from hlocc.errors import Error, ToolchainError
from hlocc.toolchain import jobs
from hlocc.toolchain.messages import receive, send


def serve(descriptor: int) -> NoReturn:
    """Answers the pool's requests until it is gone.

    Takes ("fork", folder), followed by the worker's socket and log, and ("kill", folder).
    """
    socket.setdefaulttimeout(None)  # a sitecustomize module may have set one
    control = socket.socket(fileno=descriptor)
    workers: dict[str, int] = {}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(EOFError, ConnectionError):
        jobs.preload(*receive(control))
        gc.freeze()  # or a worker's first collection would copy every page
        while True:
            request, folder = receive(control)
            if request == "kill":
                send(control, _kill(workers.pop(folder), folder))
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if len(descriptors) != 2:
                break
            workers[folder] = os.fork()
            if not workers[folder]:
                control.close()
                _work(folder, *descriptors)
            with contextlib.suppress(OSError):
                os.setpgid(workers[folder], 0)  # so that a kill reaches its assembler too
            for passed in descriptors:
                os.close(passed)
    for folder, pid in workers.items():
        _kill(pid, folder)
    os._exit(0)


def _kill(pid: int, folder: str) -> int:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    shutil.rmtree(folder, ignore_errors=True)
    return status


def _work(folder: str, descriptor: int, log: int) -> NoReturn:
    """Answers each (function, arguments) with its result, or with the error to raise."""
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        channel = socket.socket(fileno=descriptor)
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        while True:
            function, arguments = receive(channel)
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
