from pathlib import Path
from typing import NamedTuple

import pytest

from hlocc.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture
def hlocc(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, on the CPU unless it says otherwise, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HLOCC_TARGET", "cpu")

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return command
