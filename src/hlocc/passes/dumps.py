"""Writes a program's text on its way through the passes, where XLA_FLAGS asks for it, under XLA's file names."""

import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from hlocc.xla_flags import xla_flags


def wants_dumps() -> bool:
    flags = xla_flags()
    return bool(flags.dump_to or flags.dump_passes)


class Dumps:
    """As in XLA, a pattern of passes without a folder dumps to standard output."""

    def __init__(self, name: str) -> None:
        self._folder, self._pattern, *_ = xla_flags()
        self._name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:100]
        self._stem = ""

    def after_pass(self, number: int, name: str, text: Callable[[], str]) -> None:
        if self._pattern and self._pattern.search(name):
            self.write(f"{number:04}.after_{name}", text)

    def write(self, stage: str, text: Callable[[], str]) -> None:
        if not (self._folder or self._pattern):
            return
        if self._folder is None or str(self._folder) == "-":
            sys.stdout.write(f"// {self._name}.{stage}\n{text()}\n")
            return
        try:
            if not self._stem:
                self._claim_stem(self._folder, stage)
            (self._folder / f"{self._stem}.{stage}.txt").write_text(text())
        except OSError as error:
            warnings.warn(f"cannot dump to {self._folder}: {error.strerror}", stacklevel=1)
            self._folder = self._pattern = None

    def _claim_stem(self, folder: Path, stage: str) -> None:
        """Takes the next number that no other compile, of any process, has used in the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        taken = (re.match(r"module_(\d+)\.", name) for name in os.listdir(folder))
        for number in itertools.count(max((int(found[1]) + 1 for found in taken if found), default=0)):
            self._stem = f"module_{number:04}.{self._name}"
            try:
                (folder / f"{self._stem}.{stage}.txt").touch(exist_ok=False)
                return
            except FileExistsError:
                continue
