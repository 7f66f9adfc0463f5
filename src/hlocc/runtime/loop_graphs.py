"""Lets a CUDA graph decide by itself to run a loop's body again, which spares a round trip an iteration.

HIP has no conditional graph nodes, and CUDA has them from 12.4. Without them the host reads each predicate.
"""

import contextlib

from hlocc.errors import DeviceError
from hlocc.runtime.driver import LOOP_FUNCTIONS, Driver
from hlocc.runtime.executor.records import Looping

_FIRST_VERSION = 12040
# The driver alone can link cudaGraphSetConditional, so this goes to it as PTX. Every 256th iteration ends the
# graph, so that the host gets to see Ctrl-C.
_DECIDE = b"""
.version 8.0
.target sm_80
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.global .align 4 .u32 iterations;
.visible .entry decide(.param .u64 condition, .param .u64 predicate) {
  .reg .b64 %handle, %address;
  .reg .b32 %again, %count;
  ld.param.u64 %handle, [condition];
  ld.param.u64 %address, [predicate];
  ld.u8 %again, [%address];
  ld.global.u32 %count, [iterations];
  add.u32 %count, %count, 1;
  and.b32 %count, %count, 255;
  st.global.u32 [iterations], %count;
  min.u32 %again, %again, %count;
  {
    .param .b64 first;
    .param .b32 second;
    st.param.b64 [first], %handle;
    st.param.b32 [second], %again;
    call.uni cudaGraphSetConditional, (first, second);
  }
  ret;
}
"""


def looping(driver: Driver) -> Looping:
    """Null where the driver cannot do it."""
    if driver.vendor == "nvidia" and driver.version() >= _FIRST_VERSION:
        with contextlib.suppress(DeviceError):
            functions = {key: driver.optional(symbol) for key, symbol in LOOP_FUNCTIONS.items()}
            module = driver.get("load_module", _DECIDE)
            return Looping.new(decide=driver.get("get_function", module, b"decide"), **functions)
    return Looping(0)
