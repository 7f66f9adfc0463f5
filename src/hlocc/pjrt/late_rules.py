"""Lowering rules for primitives that may be defined after the plugin has loaded."""

import dataclasses
from functools import partial
from typing import Any

from jax._src.interpreters import mlir, partial_eval

from hlocc.pjrt import PLATFORM, USUAL_PLATFORMS, user_kernels
from hlocc.targets import Target


def register(target: Target) -> None:
    tables = mlir._platform_specific_lowerings
    tables[PLATFORM] = _Rules(target, tables[PLATFORM])
    rules_of_rocm, tables["rocm"] = tables["rocm"], _MendingRules()
    for primitive, entry in rules_of_rocm.items():
        tables["rocm"][primitive] = entry


class _MendingRules(dict[Any, Any]):
    """ROCm's rules, where jax-triton enters its primitive once that is complete.

    The rule for dead code in jax-triton 0.4 has a signature that JAX 0.12 cannot call, and JAX's default serves.
    """

    def __setitem__(self, primitive: Any, entry: Any) -> None:
        super().__setitem__(primitive, entry)
        if primitive.name == "triton_kernel_call":
            partial_eval.dce_rules.pop(primitive, None)


class _Rules(dict[Any, Any]):
    """JAX's table of rules for hlocc, which finds some only when it is asked.

    Those of users' kernels go by the primitive's name. A library's primitive that has rules only for the usual
    platforms gets the one for this kind of device, which most often calls an FFI handler.
    """

    def __init__(self, target: Target, rules: dict[Any, Any]) -> None:
        super().__init__(rules)
        self._target = target

    def get(self, primitive: Any, default: Any = None) -> Any:
        if entry := super().get(primitive):
            return entry
        general = mlir._lowerings.get(primitive)
        usual = mlir._platform_specific_lowerings[USUAL_PLATFORMS[self._target.vendor]].get(primitive)
        if primitive.name in user_kernels.RULES:
            model = general or usual or mlir._platform_specific_lowerings["cuda"][primitive]
            return dataclasses.replace(model, rule=partial(user_kernels.RULES[primitive.name], self._target))
        return default if general or not usual else usual

    def __contains__(self, primitive: object) -> bool:
        return self.get(primitive) is not None

    def __getitem__(self, primitive: Any) -> Any:
        if entry := self.get(primitive):
            return entry
        raise KeyError(primitive)
