"""The options of one compile. `driver.resolve_options` makes them from arguments and settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Everything but the program and the target that can change the compiled bytes."""

    disable_passes: tuple[str, ...] = ()
    deterministic: bool = False
    libraries: bool = True
    autotune: bool = False
    pipeline: tuple[str, ...] | None = None  # the passes to run, if not the default ones
