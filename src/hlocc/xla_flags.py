"""XLA's flags, from XLA_FLAGS and from JAX's `compiler_options`.

A few are honoured. Those that would change XLA's results get a warning. The rest only tune XLA, and are ignored.
"""

import os
import re
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hlocc import config
from hlocc.errors import UsageError

_XLA_PASS_NAMES = {
    "algsimp": "simplify",
    "constant_folding": "constant-folding",
    "while-loop-invariant-code-motion": "loops",
    "all-reduce-combiner": "combine-collectives",
}
_DETERMINISM = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
PER_PROGRAM_FLAGS = (*_DETERMINISM, "xla_disable_hlo_passes")  # honoured in `compiler_options` too
_NUMERICS = re.compile("excess_precision|fast_math|fast_min_max|_ftz$|default_to_alg|strict_dot|_max_isa$")


class XlaFlags(NamedTuple):
    dump_to: Path | None = None
    dump_passes: re.Pattern[str] | None = None
    disable_passes: tuple[str, ...] = ()  # under hlocc's names where it has the pass
    deterministic: bool = False
    host_devices: str = ""


def _read_environment() -> dict[str, str]:
    text = config.XLA_FLAGS.get()
    if not text.startswith("-") and os.path.isfile(text):  # XLA also takes the name of a file of flags
        text = Path(text).read_text(errors="replace")
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # patterns keep their backslashes
    try:
        return {name.lstrip("-"): value for name, _, value in (word.partition("=") for word in words)}
    except ValueError as error:
        raise UsageError(f"cannot read XLA_FLAGS: {error}") from None


def warn_of_ignored_flags() -> None:
    """Warns of each flag in XLA_FLAGS that changes XLA's results and not hlocc's."""
    for name in filter(_NUMERICS.search, _read_environment()):
        warnings.warn(f"hlocc ignores --{name} in XLA_FLAGS, so results may differ from XLA's", stacklevel=1)


def xla_flags(overrides: Mapping[str, str] = {}) -> XlaFlags:
    """The flags that hlocc honours. `overrides` take precedence over XLA_FLAGS."""
    flags = {**_read_environment(), **overrides}
    pattern = flags.get("xla_dump_hlo_pass_re")
    try:
        dump_passes = re.compile(pattern) if pattern else None
    except re.error as error:
        raise UsageError(f"--xla_dump_hlo_pass_re={pattern} in XLA_FLAGS is not a pattern: {error}") from None
    names = filter(None, flags.get("xla_disable_hlo_passes", "").split(","))
    return XlaFlags(
        Path(flags["xla_dump_to"]).expanduser() if flags.get("xla_dump_to") else None,
        dump_passes,
        tuple(_XLA_PASS_NAMES.get(name, name) for name in names),
        any(flags.get(name, "false").lower() in ("", "true", "1") for name in _DETERMINISM),
        flags.get("xla_force_host_platform_device_count", ""),
    )
