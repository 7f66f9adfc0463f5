"""The settings, and the page that lists them."""

import re
from pathlib import Path

import pytest

import hlocc
from hlocc import config
from hlocc.targets import parse_target
from hlocc.toolchain import find_tools

ROOT = Path(__file__).parents[2]


def test_the_docs_list_each_setting_once_with_its_default():
    [page] = ROOT.glob("docs/**/settings.md")
    rows = [line.split("|")[1:3] for line in page.read_text().splitlines() if line.startswith("| `")]
    listed = [(name, default.strip()) for names, default in rows for name in re.findall(r"`(\w+)`", names)]
    assert sorted(name for name, _ in listed) == sorted(config.SETTINGS)
    for name, default in listed:
        setting, literal = config.SETTINGS[name], re.fullmatch(r"`([^`]*)`", default)
        assert setting.default == setting.read(literal[1]) if literal else not setting.default, name


def test_no_other_module_reads_a_variable():
    """The rest only hand the environment to the processes that they start."""
    reading = re.compile(r"environ\.get|environ\[[^]]*\](?! =)|in os\.environ\b(?!\.items)|os\.getenv")
    readers = [path.name for path in ROOT.glob("src/hlocc/**/*.py") if reading.search(path.read_text())]
    assert readers == ["config.py"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("HLOCC_LIBRARIES", "maybe"),
        ("HLOCC_WORKERS", "0"),
        ("HLOCC_CACHE_SIZE", "lots"),
        ("HLOCC_COLLECTIVE_TIMEOUT", "soon"),
        ("HLOCC_LLVM_OPTIONS", "-O7"),
        ("HLOCC_LLVM_OPTIONS", '"-x'),
    ],
)
def test_a_bad_value_names_its_variable(name, text, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(hlocc.Error, match=f"{name} must be .*{text}"):
        config.SETTINGS[name].get()


@pytest.mark.parametrize("name", ["ROCM_PATH", "HIP_PATH"])
def test_tools_are_found_where_libraries_are(name, tmp_path, monkeypatch):
    from hlocc.runtime.libraries.search import library_folders

    (tmp_path / "llvm/bin").mkdir(parents=True)
    (tmp_path / "llvm/bin/ld.lld").touch()
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.setenv(name, str(tmp_path))
    assert find_tools(parse_target("gfx942")).linker == str(tmp_path / "llvm/bin/ld.lld")
    assert next(library_folders("amd")) == tmp_path / "lib"
