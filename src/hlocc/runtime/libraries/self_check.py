"""Tries a vendor's library on known results, once for each version of it and each kind of GPU."""

import warnings
from collections.abc import Iterable

from hlocc import toolchain
from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.runtime.device import Device


def is_trusted(title: str, version: str, trials: Iterable[tuple[str, bool]], device: Device) -> bool:
    """Whether the library gets every trial right, now or in an earlier process. Warns if it does not.

    `trials` gives what it computed and whether that was right. Only results are remembered: a failed call may
    have a passing cause, such as a full disk.
    """
    cache = toolchain.open_cache()
    key = toolchain.cache_key("library results", title, version, device.chip, device.model)
    fault = cache.get(key)
    if fault is None:
        try:
            fault = _first_fault(trials).encode()
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            cause = str(error).partition(";")[0]
            warnings.warn(
                f"{title} does not work on {device.chip} ({cause}), so generated kernels take its place",
                stacklevel=1,
            )
            return False
        cache.put(key, fault)
    if fault:
        warnings.warn(
            f"{title} failed hlocc's check on {device.chip} ({fault.decode()}), so generated kernels take its "
            "place; `hlocc cache clear` has it checked again",
            stacklevel=1,
        )
    return not fault


def _first_fault(trials: Iterable[tuple[str, bool]]) -> str:
    has_run = False
    for name, is_right in trials:
        if not is_right:
            return f"a wrong {name}"
        has_run = True
    if not has_run:
        raise DeviceError("it has no algorithm for any of hlocc's trials")
    return ""
