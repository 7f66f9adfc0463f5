"""Runs a folder, or a .tar.xz, of test programs and prints a table by op.

python tools/corpus stablehlo-testdata.tar.xz --target gfx942 --device emulator --sample 1
"""

import argparse
import os
import queue
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import ERROR, PASS, STATUSES, WRONG, Setup, find_cases, sample
from worker import Worker

from hlocc.options import Options


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tools/corpus", description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of .mlir or .hlo files, or a .tar.xz of one")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device", choices=["emulator"], help="run AMD code without a GPU")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--sample", type=int, metavar="N", help="a fixed sample of N cases of each op")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for one case")
    parser.add_argument(
        "--fold", action="store_true", help="fold constants, so that little may be left to run"
    )
    parser.add_argument("--libraries", action="store_true", help="call the vendor's libraries too")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print a line for the cases that pass too")
    arguments = parser.parse_args()
    if not (
        arguments.corpus.is_dir() or (arguments.corpus.is_file() and tarfile.is_tarfile(arguments.corpus))
    ):
        parser.error(f"{arguments.corpus} is neither a folder nor an archive")
    return parser, arguments


def unpacked(corpus, scratch):
    if corpus.is_dir():
        return corpus
    with tarfile.open(corpus) as archive:
        archive.extractall(scratch, filter="data")
    entries = list(scratch.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else scratch


def run_all(cases, setup, arguments):
    """Yields each case with its outcome, in order."""
    idle = queue.SimpleQueue()
    workers = [Worker(setup, arguments.timeout) for _ in range(max(arguments.jobs, 1))]
    for worker in workers:
        idle.put(worker)

    def run_one(case):
        worker = idle.get()
        try:
            return case, worker.judge(case)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        yield from threads.map(run_one, cases)
    for worker in workers:
        worker.stop()


def print_table(counts):
    total = sum(counts.values(), Counter())
    statuses = [status for status in STATUSES if total[status]]
    width = max(len("total"), *map(len, counts))
    print(f"\n{'op':{width}}", *(f"{status:>11}" for status in statuses))
    for group, row in [*counts.items(), ("total", total)]:
        print(f"{group:{width}}", *(f"{row[status] or '.':>11}" for status in statuses))
    print(" " * width, *(f"{total[status] / total.total():>11.2%}" for status in statuses))


def main():
    parser, arguments = parse_arguments()
    options = Options(
        disable_passes=() if arguments.fold else ("constant-folding",),
        deterministic=arguments.deterministic,
        libraries=arguments.libraries,
    )
    setup = Setup(arguments.target, arguments.device, arguments.compile_only, options)
    counts = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        cases = find_cases(unpacked(arguments.corpus, Path(scratch)), arguments.match)
        cases = sample(cases, arguments.sample) if arguments.sample else cases
        if not cases:
            parser.error("no case matches")
        for case, outcome in run_all(cases, setup, arguments):
            counts[case.group][outcome.status] += 1
            if arguments.verbose or (outcome.status != PASS and outcome.detail):
                print(f"{outcome.status}: {case.name}: {' '.join(outcome.detail.split())[:400]}", flush=True)
    print_table(counts)
    return any(row[WRONG] or row[ERROR] for row in counts.values())


if __name__ == "__main__":
    sys.exit(main())
