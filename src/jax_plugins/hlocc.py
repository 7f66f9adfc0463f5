"""JAX finds this module by itself. It imports hlocc only if JAX_PLATFORMS names it."""

from typing import Any


def initialize() -> None:
    import jax
    from jax._src import xla_bridge

    platforms = (jax.config.jax_platforms or "").split(",")
    if "hlocc" not in platforms:
        return
    if "cpu" not in platforms:  # callbacks put their arguments there
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))
    xla_bridge.register_backend_factory("hlocc", _make_client, fail_quietly=False)
    from hlocc.pjrt import ffi

    ffi.watch_registrations()  # before a vendor's plugin takes the handlers that wait for it


def _make_client() -> Any:
    from hlocc.pjrt import make_client

    return make_client()
