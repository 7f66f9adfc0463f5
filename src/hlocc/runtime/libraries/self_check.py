"""Tries a vendor's library on known results, once for each version of it and each kind of GPU."""

import warnings
from collections.abc import Callable

from hlocc import toolchain
from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.runtime.device import Device


def is_trusted(title: str, version: str, find_fault: Callable[[], str], device: Device) -> bool:
    """Whether `find_fault` found nothing wrong, now or in an earlier process. Warns if it did."""
    cache, key = (
        toolchain.open_cache(),
        toolchain.cache_key("library", title, version, device.chip, device.model),
    )
    fault = cache.get(key)
    if fault is None:
        try:
            fault = find_fault().encode()
        except OutOfMemoryError:  # no fault of the library's, so it must not be remembered
            raise
        except DeviceError as error:
            fault = str(error).partition(";")[0].encode()
        cache.put(key, fault)
    if fault:
        warnings.warn(
            f"{title} failed hlocc's check on {device.chip} ({fault.decode()}), so generated kernels take its "
            "place; `hlocc cache clear` has it checked again",
            stacklevel=1,
        )
    return not fault
