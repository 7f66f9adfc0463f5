"""hlocc as a back end of JAX, through the PJRT C API.

The plumbing is `protocol` (the layouts), `native` (what must be fast, or must not take the GIL) and `bridge`
(the table that joins them). The meaning is in `client`, `executables`, `transfers` and `profiler`. `lowerings`,
`callbacks`, `linalg` and `dlpack` give JAX what it has only for platforms that it knows.
"""

import functools
import re
from typing import Any

from hlocc.errors import UnsupportedError

PLATFORM = "hlocc"
USUAL_PLATFORMS = {"amd": "rocm", "nvidia": "cuda", "cpu": "cpu"}  # JAX's own, by a target's vendor
OLDEST_JAX = (0, 11, 2)


def make_client() -> Any:
    import jax

    if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise UnsupportedError(f"hlocc needs JAX {oldest} or newer, and this is JAX {jax.__version__}")
    try:
        from jax._src.lib import xla_client

        _load()
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"this version of hlocc does not work with JAX {jax.__version__} ({error}); upgrade hlocc"
        ) from error
    return xla_client.make_c_api_client(PLATFORM, {}, None)


@functools.cache
def _load() -> None:
    from jax._src.lib import _profiler, xla_client

    from hlocc.pjrt import cudnn_attention, dlpack, ffi, late_rules, lowerings, platforms
    from hlocc.pjrt.plugin import Plugin

    plugin = Plugin()
    lowerings.register(plugin.client.target)
    late_rules.register(plugin.client.target)
    cudnn_attention.register()
    ffi.watch_registrations()
    platforms.register(plugin.client.target)
    dlpack.register(plugin.client)
    capsule = plugin.capsule()
    xla_client.load_pjrt_plugin_with_c_api(PLATFORM, capsule)
    _profiler.register_plugin_profiler(capsule)
    xla_client.initialize_pjrt_plugin(PLATFORM)
