"""Prints the tables of docs/reference/performance.md from the JSON files of compare.py, and draws its chart.

python benchmarks/report.py docs/reference/performance.svg "H100=gpu.json" "CPU=cpu.json"
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

TITLES = {"hlocc": "hlocc", "generated": "libraries off"}


def speedups(rows, backend, figure):
    timed = {
        name: row for name, row in rows.items() if figure in row.get(backend, {}) and figure in row["xla"]
    }
    return {name: row["xla"][figure] / row[backend][figure] for name, row in timed.items()}


def table(rows):
    backends = [backend for backend in TITLES if speedups(rows, backend, "run_ms")]
    columns = {"Program": [f"`{name}`" for name in rows] + ["Geometric mean"]}
    for figure, unit in (("run_ms", "run ms"), ("compile_s", "compile s")):
        columns[f"XLA {unit}"] = [f"{row['xla'].get(figure, float('nan')):.3g}" for row in rows.values()] + [
            ""
        ]
        for backend in backends:
            ratios = speedups(rows, backend, figure)
            cells = [
                f"{rows[n][backend][figure]:.3g} ({ratios[n]:.2f}x)" if n in ratios else "failed"
                for n in rows
            ]
            columns[f"{TITLES[backend]} {unit}"] = [*cells, f"{geometric_mean(ratios.values()):.2f}x"]
    scratch = [[row[side].get("temp_bytes", 0) >> 20 for side in ("xla", "hlocc")] for row in rows.values()]
    columns["Scratch MiB, XLA / hlocc"] = [f"{theirs} / {ours}" for theirs, ours in scratch] + [""]
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values())]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def chart(runs, path):
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(runs), figsize=(4.5 * len(runs), 4.5), squeeze=False, layout="constrained"
    )
    for plot, (title, rows) in zip(axes[0], runs.items()):
        ratios = speedups(rows, "hlocc", "run_ms")
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
        bars = plot.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        plot.bar_label(bars, [f" {ratio:.2f}x " for ratio in ratios.values()], fontsize=8)
        plot.set(title=title, xscale="log", xlim=(0.3, 40), xlabel="run speed over XLA's")
        plot.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
        plot.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    named = (argument.rpartition("=")[::2] for argument in sys.argv[2:])
    runs = {title: json.loads(Path(path).read_text())["workloads"] for title, path in named}
    for title, rows in runs.items():
        print(f"## {title}\n\n{table(rows)}\n")
    chart(runs, sys.argv[1])
