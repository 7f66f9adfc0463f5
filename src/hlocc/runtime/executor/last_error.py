"""HIP 7 keeps a thread's last error until it is read, and MIOpen and PyTorch read it after their own launches.

So every failure, whether it is reported or survived, must be cleared, or it would fail their next kernel.
"""

from hlocc.native.language import call_int
from hlocc.runtime.executor.records import Gpu


def clear(gpu: Gpu) -> None:
    if gpu and gpu.is_hip:
        call_int(gpu.take_last_error)
