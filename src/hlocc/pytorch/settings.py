"""What decides the compiled code besides the graph: `torch.compile`'s options, and torch's own switches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hlocc import driver
from hlocc.errors import UsageError
from hlocc.options import Options
from hlocc.targets import Target

_AUTOTUNES = {
    "default": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}
_OPTION_TYPES = {
    "autotune": bool,
    "deterministic": bool,
    "libraries": bool,
    "disable_passes": tuple,
    "max_specializations": int,
    "allow_eager": bool,
}


@dataclass(frozen=True)
class Settings:
    autotune: bool = False
    deterministic: bool = False
    libraries: bool | None = None
    disable_passes: tuple[str, ...] = ()
    max_specializations: int = 32
    allow_eager: bool = True
    tf32_products: bool = False
    tf32_convolutions: bool = False

    def options(self, target: Target) -> Options:
        return driver.resolve_options(
            target,
            disable_passes=self.disable_passes,
            deterministic=self.deterministic,
            libraries=self.libraries,
            autotune=self.autotune,
        )


def current_settings(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Settings:
    """Checks `torch.compile`'s arguments, and completes them from torch's state."""
    if (mode or "default") not in _AUTOTUNES:
        raise UsageError(f"hlocc has no mode {mode!r}; the modes are {', '.join(_AUTOTUNES)}")
    chosen: dict[str, Any] = {
        "autotune": _AUTOTUNES[mode or "default"],
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "tf32_products": torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32",
        "tf32_convolutions": torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
    }
    for name, value in (options or {}).items():
        if name not in _OPTION_TYPES:
            raise UsageError(f"hlocc has no option {name!r}; the options are {', '.join(_OPTION_TYPES)}")
        chosen[name] = tuple(value) if isinstance(value, list) else value
        if not isinstance(chosen[name], _OPTION_TYPES[name]):
            raise UsageError(
                f"the option {name} must be of type {_OPTION_TYPES[name].__name__}, not {value!r}"
            )
    return Settings(**chosen)
