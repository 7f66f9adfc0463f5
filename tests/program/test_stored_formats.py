"""A file of each released format must keep opening and running. Never regenerate these files.

The files that call hipBLASLt and MIOpen are run beside those libraries' stand-ins, in matmul/ and convolution/.
"""

import platform

import numpy as np
import pytest
from support import STORED

import hlocc
from hlocc.program import artifact
from hlocc.runtime import collectives, devices
from hlocc.runtime.loaded import LoadedProgram


@pytest.mark.parametrize("device", [None, "emulator"] if platform.machine() == "x86_64" else ["emulator"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_runs(version, device):
    """Compiled from stored/v1.hlo, for cpu:x86-64 and gfx942."""
    x = np.arange(2048, dtype=np.float32)
    y, table = hlocc.load(STORED / f"v{version}.hlx")(np.int32(3), x, device=device)
    np.testing.assert_array_equal(y, 4 * (x + x[::-1]))
    np.testing.assert_array_equal(table, [5, 7, 11])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
@pytest.mark.parametrize("branch", [0, 1])
def test_version_1_with_collectives_in_a_conditional(branch):
    program = devices.best_program(artifact.read(STORED / "v1_collectives.hlx"), "cpu")
    team, x = collectives.local_team(2), np.float32([[1, 2, 3, 4], [10, 20, 30, 40]])
    loaded = [LoadedProgram(program, devices.host_device(member.rank), member=member) for member in team]
    results = collectives.run_together(team, lambda rank: loaded[rank]([np.int32(branch), x[rank]]))
    for rank, actual in enumerate(results):
        chosen = x.sum(0) if branch == 0 else x[1 - rank]
        for ours, expected in zip(
            actual, [chosen, x.ravel(), x.sum(0).reshape(2, 2)[rank], rank], strict=True
        ):
            np.testing.assert_array_equal(ours, expected)
