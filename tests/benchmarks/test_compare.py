import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("jax")
COMPARE = Path(__file__).parents[2] / "benchmarks" / "compare.py"


@pytest.mark.slow
def test_the_command_checks_times_and_reports(tmp_path):
    command = [sys.executable, COMPARE, "softmax", "--size", "tiny", "--json", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    row = report["workloads"]["softmax"]
    assert row["hlocc"]["check"]["passed"]
    assert row["hlocc"]["kernels"] >= 1
    assert report["summary"]["hlocc"]["run_ms"]["total"] == row["xla"]["run_ms"] / row["hlocc"]["run_ms"]


@pytest.mark.slow
def test_a_folder_of_dumps_is_checked_against_wider_types_and_timed(tmp_path):
    (tmp_path / "layer.hlo").write_text("""HloModule layer, input_output_alias={ {0}: (0, {}, may-alias) }
ENTRY main {
  cache = bf16[8,64] parameter(0)
  kernel = bf16[64,64] parameter(1)
  y = bf16[8,64] dot(cache, kernel), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  z = bf16[8,64] negate(y)
  ROOT results = (bf16[8,64], bf16[8,64]) tuple(y, z)
}
""")
    subprocess.run(
        [sys.executable, COMPARE, "--suite", tmp_path, "--json", tmp_path / "out.json"], check=True
    )
    row = json.loads((tmp_path / "out.json").read_text())["workloads"]["layer"]
    assert 0 < row["hlocc"]["check"]["error"] < 1e-2 and row["xla"]["run_ms"] > 0
