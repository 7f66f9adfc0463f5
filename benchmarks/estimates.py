"""Prints the time that `hlocc inspect` estimates for each model in a folder, beside the time that was measured.

    python benchmarks/compare.py --suite DIR --json times.json    # on a GPU
    python benchmarks/estimates.py DIR times.json --target sm_90  # anywhere

The error of one model is the larger time over the smaller, less one.
"""

import argparse
import json
import statistics
from pathlib import Path

from hlocc import driver, frontend
from hlocc.cli.analysis import Analysis
from hlocc.cli.estimate import Estimator
from hlocc.runtime import devices

LIBRARIES = {"hlocc": True, "generated": False}


def estimated_ms(path, target, libraries):
    module = driver.read_module(frontend.load_source(path), fill_constants=True)
    options = driver.resolve_options(target, libraries=libraries)
    analysis = Analysis(driver.Compilation(module, target, options, listings=True))
    return Estimator(analysis, target).total(analysis.program.thunks) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("times", type=Path, help="what compare.py --json wrote")
    parser.add_argument("--target", required=True, help="the chip on which the times were measured")
    parser.add_argument("--backend", choices=LIBRARIES, default="hlocc")
    options = parser.parse_args()
    target, factors = devices.local_target(options.target), []
    paths = {path.stem: path for path in options.folder.iterdir() if path.suffix in (".hlo", ".mlir")}
    print(f"{'model':32}{'estimate ms':>14}{'measured ms':>14}{'ratio':>8}")
    for name, row in json.loads(options.times.read_text())["workloads"].items():
        if name in paths and (measured := row.get(options.backend, {}).get("run_ms")):
            estimate = estimated_ms(paths[name], target, LIBRARIES[options.backend])
            factors.append(max(estimate / measured, measured / estimate))
            print(f"{name:32}{estimate:14.3f}{measured:14.3f}{estimate / measured:8.2f}", flush=True)
    if not factors:
        parser.error(f"{options.times} has no time of {options.backend} for a model in {options.folder}")
    print(f"geometric mean error over {len(factors)}: {statistics.geometric_mean(factors) - 1:.0%}")


if __name__ == "__main__":
    main()
