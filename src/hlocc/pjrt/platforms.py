"""For code that asks JAX which platform this is, and knows only the usual answers."""

import dataclasses
import sys
from typing import Any

from jax._src import xla_bridge
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from hlocc import config
from hlocc.pjrt import PLATFORM, USUAL_PLATFORMS
from hlocc.targets import Target


def register(target: Target) -> None:
    def call_exported(ctx: Any, *operands: Any, exported: Any) -> Any:
        """Calls the export's code for this kind of device, or else for the CPU, or else its first."""
        platforms = exported.platforms
        wanted = (PLATFORM, USUAL_PLATFORMS[target.vendor], "cpu", platforms[0])
        chosen = next(name for name in wanted if name in platforms)
        renamed = tuple(PLATFORM if name == chosen else name for name in platforms)
        return _export._call_exported_lowering(
            ctx, *operands, exported=dataclasses.replace(exported, platforms=renamed)
        )

    mlir.register_lowering(_export.call_exported_p, call_exported, platform=PLATFORM)
    if config.PLATFORM_ALIAS.get():
        _answer_as("gpu" if target.is_gpu else "cpu")


def _answer_as(alias: str) -> None:
    """Gives libraries the alias for `device.platform` and `jax.default_backend()`.

    JAX and hlocc must still see the real name, by which they choose lowerings. So the answer depends on who asks.
    """

    def aliased(real: Any) -> property:
        def platform(self: Any) -> str:
            name, asker = real.__get__(self), sys._getframe(1)
            if asker.f_code is xla_bridge.default_backend.__code__:
                asker = sys._getframe(2)
            is_ours = asker.f_globals.get("__name__", "").partition(".")[0] in ("jax", "jaxlib", "hlocc")
            return alias if name == PLATFORM and not is_ours else name

        return property(platform)

    for kind in (xla_client.Device, xla_client.Client):
        kind.platform = aliased(kind.platform)
    if alias == "gpu":  # so that `jax.devices("gpu")` finds them
        canonical = xla_bridge.canonicalize_platform
        vars(xla_bridge)["canonicalize_platform"] = lambda name: (
            PLATFORM if name == alias else canonical(name)
        )
