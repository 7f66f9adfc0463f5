"""Follows docs/internals/kernels.md in a copy of the package: one new folder, and one word of registration."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import hlocc

PAGE = Path(__file__).parents[2] / "docs/internals/kernels.md"
USE = """
import hlocc, numpy as np
text = 'x = f32[5,700] parameter(0) y = f32[5] custom-call(x), custom_call_target="row_norms"'
x = np.random.default_rng(0).standard_normal((5, 700), np.float32)
for target, device in ("cpu", None), ("gfx942", "emulator"), ("gfx1100", "emulator"):
    executable = hlocc.compile(text, target)
    assert executable.kernels[0].name.startswith("rownormkernel")
    np.testing.assert_allclose(executable(x, device=device)[0], np.linalg.norm(x, axis=1), rtol=1e-6)
"""


def test_the_example_of_the_manual_runs_on_every_target(tmp_path):
    kernels = shutil.copytree(Path(hlocc.__file__).parent, tmp_path / "hlocc") / "kernels"
    (kernels / "norm").mkdir()
    (kernels / "norm/__init__.py").touch()
    (kernels / "norm/family.py").write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1])
    registry = kernels / "__init__.py"
    registry.write_text(registry.read_text().replace("FOLDERS = (", 'FOLDERS = ("norm", '))
    subprocess.run([sys.executable, "-c", USE], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
