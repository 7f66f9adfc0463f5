"""What a corpus holds, and the ways in which a case can end."""

import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlocc import driver
from hlocc.api import Executable
from hlocc.options import Options
from hlocc.targets import parse_target

PASS = "pass"  # within the file's own bounds, or equal to XLA within the benchmarks' tolerances
CLOSE = "close"  # outside the file's own bounds, but within the tolerance of its type
COMPILED = "compiled"  # not run, or run with nothing to compare with
UNSUPPORTED = "unsupported"
INVALID = "invalid"  # refused as ill-formed, as XLA refuses it
WRONG = "wrong"
ERROR = "error"
STATUSES = (PASS, CLOSE, COMPILED, UNSUPPORTED, INVALID, WRONG, ERROR)

_TYPE_SUFFIX = re.compile(r"_(b?float|u?int|bool|complex)\d*(_.*)?$|_$")


class Case(NamedTuple):
    path: Path
    part: int | None  # which module, of a file that holds several

    @property
    def name(self):
        return self.path.name if self.part is None else f"{self.path.name}#{self.part}"

    @property
    def group(self):
        """The op that a StableHLO file is named for, or the folder that an HLO file came from."""
        stem = self.path.stem
        return stem.rpartition("__")[0].replace("__", "/") or _TYPE_SUFFIX.sub("", stem)

    def text(self):
        text = self.path.read_text()
        return text if self.part is None else _modules(text)[self.part]


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class Setup(NamedTuple):
    target: str
    device: str | None
    compile_only: bool
    options: Options

    def build(self, module):
        return driver.Compilation(module, parse_target(self.target), self.options).program

    def compile(self, module):
        return Executable([self.build(module)])

    def run(self, executable, arrays):
        device = {"device": self.device} if self.device else {}
        return [np.asarray(result) for result in executable(*arrays, **device)]


def _modules(text):
    return [part for part in re.split(r"(?m)^// -----\s*$", text) if "func.func" in part]


def find_cases(folder, pattern=""):
    cases = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".mlir", ".hlo"):
            several = path.suffix == ".mlir" and b"// -----" in path.read_bytes()
            parts = range(len(_modules(path.read_text()))) if several else [None]
            cases += [Case(path, part) for part in parts]
    return [case for case in cases if re.search(pattern, case.name)]


def sample(cases, per_group):
    """The same few cases of every group on every run."""
    groups = {}
    for case in cases:
        groups.setdefault(case.group, []).append(case)
    draws = (random.Random(name).sample(group, min(per_group, len(group))) for name, group in groups.items())
    return sorted((case for draw in draws for case in draw), key=cases.index)
