"""The translator from Python to machine code, checked against Python itself, and the loader."""

import importlib
import random
from itertools import pairwise

import pytest

import hlocc
from hlocc import native
from hlocc.native.language import Words
from hlocc.native.loader import LoadedCode
from hlocc.native.translate import translate
from hlocc.runtime.host import HostDevice
from hlocc.targets import parse_target
from hlocc.toolchain import compile_host_object

SAMPLE = """
from hlocc.native.language import Struct, Words

class Node(Struct):
    value: int
    next: "Node"

def mix(words: Words, count: int, node: Node) -> int:
    total, previous = 0, -1
    for index in range(1, count):
        if words[index] % 3 == 0 or not words[index - 1]:
            continue
        elif words[index] > 90 and previous > 50:
            break
        total, previous = _fold(total, words[index]), words[index]
        words[index] -= min(previous, 7) << 2
    while node:
        total += -node.value if total & 1 else (node.value or 5)
        node = node.next
    return total

def _fold(a: int, b: int) -> int:
    return (a * 31 ^ b) % 1000003 // 2
"""


def module_of(text, name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(name)


def test_native_code_means_what_python_does(tmp_path, monkeypatch):
    sample = module_of(SAMPLE, "native_sample", tmp_path, monkeypatch)
    compiled, rng = native.load(sample).function(sample.mix), random.Random(0)
    nodes = sample.Node.new(value=3, next=sample.Node.new(value=0))
    for count in range(40):
        values = [rng.randrange(100) for _ in range(count)]
        ours, theirs = Words.new(values), Words.new(values)
        assert compiled(ours.address, count, nodes.address) == sample.mix(theirs, count, nodes)
        assert [ours[n] for n in range(count)] == [theirs[n] for n in range(count)]


def test_what_the_subset_lacks_is_refused_with_its_line(tmp_path, monkeypatch):
    module = module_of("def f(a: int) -> int:\n    return [a]\n", "native_refused", tmp_path, monkeypatch)
    with pytest.raises(SyntaxError, match=r"native_refused.py:2: .*`\[a\]`"):
        translate([module], "x86_64")


def test_a_missing_symbol_is_an_error_and_not_an_abort():
    text = "declare void @no_such_function()\ndefine void @f() { call void @no_such_function() ret void }"
    binary = compile_host_object("missing symbol", lambda: text, parse_target("cpu"))
    with pytest.raises(hlocc.Error, match="no_such_function"):
        LoadedCode([binary])
    with pytest.raises(hlocc.Error, match="not a valid ELF object"):
        LoadedCode([binary[:100]])


def test_live_blocks_never_overlap_and_freed_ones_return_in_address_order():
    device, rng = HostDevice(0, 1), random.Random(0)
    sizes = [rng.randrange(1 << rng.randrange(1, 18)) for _ in range(100)] * 3
    arrays = [device.empty(size) for size in sizes]
    spans = sorted((array.address, array.nbytes) for array in arrays)
    assert all(a + max(size, 1) <= b for (a, size), (b, _) in pairwise(spans))
    rounds = []
    for _ in range(2):
        rng.shuffle(arrays)
        arrays.clear()
        arrays = [device.empty(size) for size in sizes]
        rounds.append([array.address for array in arrays])
    assert rounds[0] == rounds[1] and sorted(rounds[0]) == [address for address, _ in spans]
