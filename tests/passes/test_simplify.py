"""The scalar passes, on a few lines of HLO. The random programs check that they keep values."""

import pytest

import hlocc
from hlocc import frontend
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

SUM = "{ a = f32[] parameter(0) \n b = f32[] parameter(1) \n ROOT c = f32[] add(a, b) }"


def optimized(body, before=""):
    module = frontend.parse(f"{before}\nENTRY main {{\n x = f32[4,6] parameter(0)\n{body}\n}}")
    return optimize(module, Context(parse_target("cpu"), Options())).entry


def opcodes(body, before=""):
    return [i.opcode for i in optimized(body, before).instructions if i.opcode not in ("parameter", "tuple")]


def test_layout_ops_that_undo_each_other_vanish():
    assert not opcodes("""
        t = f32[6,4] transpose(x), dimensions={1,0}
        r = f32[6,1,4] reshape(t)
        s = f32[6,4] reshape(r)
        ROOT u = f32[4,6] transpose(s), dimensions={1,0}""")


@pytest.mark.parametrize(("zero", "is_kept"), [("0", True), ("-0", False)])
def test_only_negative_zero_is_the_identity_of_a_sum(zero, is_kept):
    found = opcodes(f"""
        c = f32[] constant({zero})
        b = f32[4,6] broadcast(c), dimensions={{}}
        ROOT y = f32[4,6] add(x, b)""")
    assert ("add" in found) == is_kept


def test_work_moves_before_a_broadcast():
    entry = optimized("b = f32[4,6,9] broadcast(x), dimensions={0,1} \n ROOT y = f32[4,6,9] sine(b)")
    assert [inst.dims for inst in entry.instructions if inst.opcode == "sine"] == [(4, 6)]


def test_sums_with_combiners_of_different_names_are_one():
    body = """
        z = f32[] constant(0)
        p = f32[4] reduce(x, z), dimensions={1}, to_apply=first
        q = f32[4] reduce(x, z), dimensions={1}, to_apply=second
        ROOT y = f32[4] multiply(p, q)"""
    assert opcodes(body, f"first {SUM}\nsecond {SUM}").count("reduce") == 1


def test_a_loop_is_counted_and_loses_its_counter_and_invariant_work():
    state = "(s32[], f32[4,6], f32[4,6])"
    parts = f"s = {state} parameter(0) \n i = s32[] get-tuple-element(s), index=0"
    before = f"""
        test {{ {parts}
            n = s32[] constant(100)
            ROOT more = pred[] compare(i, n), direction=LT }}
        step {{ {parts}
            v = f32[4,6] get-tuple-element(s), index=1
            w = f32[4,6] get-tuple-element(s), index=2
            three = s32[] constant(3)
            j = s32[] add(i, three)
            e = f32[4,6] exponential(w)
            u = f32[4,6] multiply(v, e)
            ROOT t = {state} tuple(j, u, w) }}"""
    body = f"""
        z = s32[] constant(0)
        start = {state} tuple(z, x, x)
        end = {state} while(start), condition=test, body=step
        ROOT y = f32[4,6] get-tuple-element(end), index=1"""
    (loop,) = (inst for inst in optimized(body, before).instructions if inst.opcode == "loop")
    assert loop.op.trip_count == 34
    assert [i.opcode for i in loop.op.body.instructions] == [
        "parameter",
        "parameter",
        "multiply",
        "tuple",
    ]


def test_a_required_pass_cannot_be_turned_off():
    with pytest.raises(hlocc.Error, match="optional passes are"):
        hlocc.compile("ENTRY m { x = f32[] parameter(0) }", target="cpu", disable_passes=["inline"])
