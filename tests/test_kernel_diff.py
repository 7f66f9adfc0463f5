"""tools/kernel_diff.py, on a repository of two commits."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RENAME_KERNELS_AND_CHANGE_ABS = """
from hlocc.toolchain import batch
digest = batch.cache_key
batch.cache_key = lambda *parts: digest("renamed", *parts)
from hlocc import frontend
read = frontend.load_source
frontend.load_source = lambda *given: (source := read(*given))._replace(text=source.text.replace("abs", "floor"))
"""


@pytest.mark.slow
def test_changed_code_is_shown_and_changed_names_are_not(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for command in (
        "init -q",
        "add src",
        "-c user.name=test -c user.email=test@example.com commit -qm first",
    ):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    with (tmp_path / "src/hlocc/cli/__init__.py").open("a") as file:
        file.write(RENAME_KERNELS_AND_CHANGE_ABS)
    for op in ("abs", "negate"):
        (tmp_path / f"{op}.hlo").write_text(f"x = f32[64] parameter(0) y = f32[64] {op}(x)")
    flags = "--file abs.hlo --file negate.hlo -t gfx942 --asm --store store".split()
    command = [sys.executable, "tools/kernel_diff.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1 changed, 1 the same" in done.stdout, done.stderr
    assert "abs.hlo on gfx942" in done.stdout and "instructions" in done.stdout and "registers" in done.stdout
    assert "+v_floor_f32" in done.stdout
