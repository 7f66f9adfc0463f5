"""The HTML report, in a real browser."""

import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><img src=x onerror=document.title=1><!--"
PROGRAM = f"""ENTRY main {{
  x = f32[32,32] parameter(0)
  square = f32[32,32] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  wave = f32[32,32] sine(square), metadata={{source_file="{MARKUP}" source_line=3}}
  larger = f32[32,32] exponential(wave), metadata={{source_file="model.py" source_line=2}}
  ROOT y = f32[32,32] dot(larger, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}"""
# Appended to the page: clicks as a user would, and leaves what it saw in the document.
CLICKS = """<script>
const seen = [], text = id => document.getElementById(id).textContent;
const search = document.getElementById("filter");
search.value = "sine", search.dispatchEvent(new Event("input"));
const rows = document.querySelectorAll("#steps button:not([hidden])");
rows[0].click();
seen.push(rows.length, text("reasons"));
for (const tab of document.querySelectorAll("#tabs button")) tab.click(), seen.push(text("listing"));
for (const query of [".node", ".edge", ".buffer.chosen", "img"]) seen.push(document.querySelectorAll(query).length);
document.body.textContent = seen.join("@@");
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_user_can_find_a_kernel_and_read_all_about_it(hlocc, tmp_path):
    Path("program.hlo").write_text(PROGRAM)
    Path("model.py").write_text("import jax\ny = exp(x) if a<b else x\n")
    hlocc("inspect", "program.hlo", "--html", "report.html")
    page = Path("report.html").read_text()
    assert not re.search(r"<(?:link|img)|<script[^>]* src", page)
    Path("report.html").write_text(page + CLICKS)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        CHROMIUM,
        *flags.split(),
        f"--user-data-dir={tmp_path}/profile",
        (tmp_path / "report.html").as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout
    body = html.unescape(re.search(r"(?s)<body>(.*)</body>", document)[1])
    rows, reasons, source, hlo, llvm, assembly, *counts = body.split("@@")
    assert rows == "1" and "is a matmul" in reasons
    assert f"{MARKUP}:3" in source and "model.py:2\n    y = exp(x) if a<b else x" in source
    assert "sine(" in hlo and "exponential(" in hlo and "define" in llvm and "ret" in assembly
    assert counts == ["3", "2", "1", "0"] and "<title>main: hlocc report</title>" in document


def test_an_artifact_gives_a_report_too(hlocc, examples):
    hlocc("compile", examples / "softmax.hlo", "-t", "gfx942", "-o", "model.hlx")
    hlocc("inspect", "model.hlx", "--html", "report.html")
    assert '"occupancy":' in Path("report.html").read_text()


def test_a_dump_without_its_constants_can_be_inspected_but_not_run(hlocc):
    Path("dump.hlo").write_text(
        "x = f32[64] parameter(0)  w = f32[64] constant({...})  y = f32[64] add(x, w)"
    )
    assert "made up" in hlocc("inspect", "dump.hlo", "--html", "report.html").err
    assert "leaves out" in hlocc("run", "dump.hlo", status=1).err
