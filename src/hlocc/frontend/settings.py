"""How to read a program."""

from collections.abc import Container
from typing import NamedTuple


class Settings(NamedTuple):
    # Give elided constants made-up values, for benchmarking.
    fill_constants: bool = False
    # The function or computation to run, if not the usual one.
    entry: str | None = None
    # The custom calls that the compiler implements. With None, every target is read.
    custom_calls: Container[str] | None = None
    # Keep the shardings, so that the module is partitioned. Otherwise it runs on whole arrays.
    partition: bool = False
    # In StableHLO, whether propagation may choose the shardings that are not stated, for parameters and for results.
    propagates_to: tuple[bool, bool] = (True, True)
    # Without it, HLO that breaks an op's rules is kept as written, as are dynamic shapes, fit only to print.
    verify: bool = True
