"""Checks and times hlocc beside XLA, or beside IREE when compiling for an AMD chip.

Inputs, references and checks run side by side, each in a process of its own. Then each back end is timed
alone, in one process that a trivial program has warmed and whose disk caches start empty. Compile time runs
from a lowered program to its first result, less one steady run. Run time is the median of five batches of
about 50 ms, on arrays that are already on the device.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import accuracy
import backends
import catalogue
import measure
import models
import suite

MIB = 1 << 20


class Failure(Exception):
    """A worker raised, died or ran out of time."""


class Worker:
    def __init__(self, timeout):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self.pool.submit(os.getpid)
        self.timeout = timeout

    def call(self, function, *args):
        try:
            return self.pool.submit(function, *args).result(self.timeout)
        except TimeoutError:
            os.kill(self.pid.result(), signal.SIGKILL)
            raise Failure(f"no answer in {self.timeout} s") from None
        except Exception as error:
            lines = "".join(traceback.format_exception(error.__cause__ or error)).strip('"\n').splitlines()
            raise Failure("\n".join(line[:400] for line in lines[-12:])) from None

    def close(self):
        self.pool.shutdown()


class Comparison:
    def __init__(self, options, setup):
        self.options, self.setup = options, setup
        self.rows = {workload: {name: {} for name in options.backends} for workload in options.workloads}
        self.report = {
            "size": setup.size,
            "through_jax": setup.through_jax,
            "devices": {},
            "workloads": self.rows,
        }
        self.timers = {}
        self.failed = False
        self.started = time.perf_counter()

    def run(self):
        options = self.options
        with ThreadPoolExecutor(len(options.backends)) as starters:
            starting = [
                starters.submit(self._timer, name) for name in options.backends if not options.check_only
            ]
            if not options.suite and (options.check_only or not self.setup.cross_target):
                self._prepare_and_check()
        try:
            for name, future in zip(options.backends, starting):
                with self.reporting(f"starting {name}", {}):
                    future.result()
            if self.timers:
                self._time_all()
        finally:
            for timer in self.timers.values():
                timer.close()
        if options.suite and not options.time_only:
            suite.Checker(self).check_all()
        self._save()
        print(f"{'FAILED' if self.failed else 'done'} after {time.perf_counter() - self.started:.0f} s")

    @contextlib.contextmanager
    def reporting(self, what, row):
        try:
            yield
        except Failure as failure:
            self.failed, row["failure"] = True, str(failure)
            print(f"{what} FAILED:\n{failure}", flush=True)

    def _save(self):
        if self.options.json:
            self.options.json.write_text(json.dumps(self.report, indent=1) + "\n")

    # Side by side

    def alone(self, function, *args):
        """Runs in a fresh process, and again if it found the device's memory taken by the others."""
        for retries in (2, 1, 0):
            with contextlib.closing(Worker(self.options.timeout)) as worker:
                try:
                    return worker.call(function, self.setup, *args)
                except Failure as failure:
                    if not retries or "outofmemory" not in "".join(filter(str.isalpha, str(failure))).lower():
                        raise
            time.sleep(3)

    def _prepare(self, workload):
        marker = self.setup.folder / workload / "failed"
        try:
            if not measure.is_prepared(self.setup, workload, not self.options.time_only):
                self.alone(measure.prepare, workload, not self.options.time_only)
        except Failure:
            marker.touch()
            raise

    def _deviations(self, workload, name):
        kept = self.setup.folder / workload / "xla.json"
        if name == "xla" and kept.exists():
            return [accuracy.Deviation(*each) for each in json.loads(kept.read_text())]
        deviations = self.alone(measure.check, workload, name)
        if name == "xla":
            kept.write_text(json.dumps(deviations))
        return deviations

    def _prepare_and_check(self):
        ours = [name for name in self.options.backends if name in ("hlocc", "generated")]
        checked = [] if self.options.time_only else ["xla", *ours]
        jobs = {}
        with ThreadPoolExecutor(self.options.jobs) as pool:
            # The large models come last in the list, so start there. A check waits for its preparation,
            # which is ahead of it in the queue.
            for workload in reversed(self.rows):
                (self.setup.folder / workload).mkdir(exist_ok=True)
                (self.setup.folder / workload / "failed").unlink(missing_ok=True)
                prepared = pool.submit(self._prepare, workload)
                jobs[workload] = prepared, {n: pool.submit(self._deviations, workload, n) for n in checked}
            for workload, (prepared, checks) in jobs.items():
                with self.reporting(f"preparing {workload}", {}):
                    prepared.result()
                for name in checked[1:]:
                    with self.reporting(f"checking {workload} on {name}", self.rows[workload][name]):
                        self.judge(workload, name, checks[name].result(), checks["xla"].result())

    def judge(self, workload, name, ours, xla):
        verdict = accuracy.judge(ours, xla)
        self.rows[workload][name]["check"] = verdict._asdict()
        self.failed |= not verdict.passed
        print(
            f"{workload:20} {name:9} {'right' if verdict.passed else 'WRONG'}  output {verdict.output}: "
            f"error {verdict.error:.1e}, XLA's {xla[verdict.output].error:.1e}, bound {verdict.bound:.1e}"
            f"  [{time.perf_counter() - self.started:.0f} s]",
            flush=True,
        )
        if not verdict.passed:
            wrong = [n for n, pair in enumerate(zip(ours, xla)) if not accuracy.judge(*zip(pair)).passed]
            print(f"{len(wrong)} of its {len(ours)} outputs are past their bounds: {wrong[:20]}", flush=True)
        self._save()

    # One at a time

    def _timer(self, name, preallocates=False):
        if name not in self.timers:
            timer, setup = Worker(self.options.timeout), self.setup._replace(preallocates=preallocates)
            kind, programs = (
                (suite.Timer, self.options.suite) if self.options.suite else (measure.Timer, list(self.rows))
            )
            try:
                device = timer.call(measure.start_timer, kind, setup, name, programs)
            except Failure:
                timer.close()
                raise
            self.timers[name], self.report["devices"][name] = timer, device
        return self.timers[name]

    def _ask(self, name, *question):
        timer = self._timer(name)
        try:
            return timer.call(measure.ask_timer, *question)
        except Failure:
            self.timers.pop(name).close()  # a device fault spoils the whole process
            raise

    def _time(self, name, workload):
        """A large model gets a process of its own and no other, since allocators keep the device's memory."""
        if not (self.options.suite and suite.is_large(self.options.suite[workload])):
            return self._ask(name, "time", workload)
        while self.timers:
            self.timers.popitem()[1].close()
        self._timer(name, preallocates=True)
        times = self._ask(name, "time", workload)
        self.timers.pop(name).close()
        return times

    def _time_all(self):
        names = [name for name in self.options.backends if name in self.timers]
        print("\n" + "; ".join(f"{name}: {self.report['devices'][name]}" for name in names))
        bandwidth = 0
        for name in () if self.setup.cross_target else names:
            with self.reporting(f"copying on {name}", {}):
                bandwidth = max(bandwidth, self._ask(name, "copy_bandwidth"))
        if bandwidth:
            self.report["copy_bytes_per_s"] = bandwidth
            print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. 'of copy' counts each argument and result once.")
        print(
            _line(
                "",
                "",
                "compile s",
                f"vs {names[0]}",
                "run ms",
                f"vs {names[0]}",
                "of copy",
                "temp MiB",
                "kernels",
            )
        )
        for workload, row in self.rows.items():
            for name in names:
                with self.reporting(f"timing {workload} on {name}", row[name]):
                    row[name] |= self._time(name, workload)
                    print(_line(workload, name, *_cells(row[name], row[names[0]], bandwidth)), flush=True)
            self._save()
        self.report["summary"] = {name: self._summarize(name, names[0]) for name in names[1:]}

    def _summarize(self, name, baseline):
        summary = {}
        for key in ("compile_s", "run_ms"):
            pairs = [(row[baseline].get(key), row[name].get(key)) for row in self.rows.values()]
            if pairs := [pair for pair in pairs if all(time and time > 0 for time in pair)]:
                ratios = [theirs / ours for theirs, ours in pairs]
                mean, total = (
                    statistics.geometric_mean(ratios),
                    sum(p[0] for p in pairs) / sum(p[1] for p in pairs),
                )
                summary[key] = {
                    "geometric_mean": mean,
                    "total": total,
                    "worst": min(ratios),
                    "count": len(pairs),
                }
                print(
                    f"{name} against {baseline}, {key.split('_')[0]} speed over {len(pairs)}: "
                    f"geometric mean {mean:.2f}x, total {total:.2f}x, worst {min(ratios):.2f}x"
                )
        return summary


def _line(workload, name, *cells):
    return f"{workload:20} {name:9}" + "".join(f"{cell:>10}" for cell in cells)


def _cells(mine, baseline, bandwidth):
    def speedup(key):
        return f"{baseline[key] / mine[key]:.2f}x" if mine is not baseline and baseline.get(key) else ""

    run_ms, temp = mine["run_ms"], mine["temp_bytes"]
    return (
        f"{mine['compile_s']:.2f}",
        speedup("compile_s"),
        f"{run_ms:.3f}" if run_ms else "",
        speedup("run_ms"),
        f"{mine['argument_and_result_bytes'] / run_ms * 1e3 / bandwidth:.0%}" if run_ms and bandwidth else "",
        "" if temp is None else f"{temp / MIB:.0f}",
        mine["kernels"] or "",
    )


def parse_options(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(catalogue.FIXED)}")
    add("--further", action="store_true", help=f"make the default {', '.join(catalogue.FURTHER)}")
    add("--suite", type=Path, metavar="DIR", help="take the workloads from a folder of HLO dumps and scripts")
    add("--size", choices=("tiny", "cpu", "gpu"), default="cpu")
    add("--device", choices=("cpu", "gpu"), help="default: gpu at size gpu, else cpu")
    add(
        "--target",
        metavar="GFX",
        help="time compiling for this AMD chip; with --check-only, run the emulator",
    )
    add(
        "--backends",
        help="of xla, hlocc, generated (hlocc without libraries) and iree; the first is the baseline",
    )
    add("--through", choices=("api", "jax"), default="api", help="hlocc.compile, or hlocc as a JAX back end")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--check-only", action="store_true")
    only.add_argument("--time-only", action="store_true")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--keep", type=Path, metavar="DIR", help="keep inputs and references here, and reuse them")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that prepare and check")
    add("--timeout", type=int, default=600, metavar="SECONDS", help="for any one step")
    options = parser.parse_args(arguments)
    default, programs = catalogue.FURTHER if options.further else catalogue.FIXED, catalogue.PROGRAMS
    if options.suite:
        if not options.suite.is_dir() or options.target:
            parser.error("--suite takes a folder, whose models must run on this machine")
        paths = sorted(options.suite.iterdir())
        options.suite = default = programs = {
            path.stem: path for path in paths if path.suffix in models.KINDS
        }
        options.through = "jax"
        if not programs:
            parser.error("the folder holds no .hlo or .py file")
    options.workloads = options.workloads or list(default)
    options.backends = (options.backends or ("iree,hlocc" if options.target else "xla,hlocc")).split(",")
    options.device = options.device or ("gpu" if options.size == "gpu" and not options.target else "cpu")
    usable = [name for name in backends.NAMES if name != ("xla" if options.target else "iree")]
    for given, known in ((options.workloads, programs), (options.backends, usable)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return options


def main(arguments=None):
    options = parse_options(arguments)
    with contextlib.ExitStack() as cleanup:
        root = options.keep or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hlocc-bench-")))
        folder = root / f"{options.size}-{options.device}-{catalogue.version()}"
        (folder / "caches").mkdir(parents=True, exist_ok=True)
        cleanup.callback(shutil.rmtree, folder / "caches", ignore_errors=True)
        setup = backends.Setup(options.size, options.device, options.target, options.through == "jax", folder)
        comparison = Comparison(options, setup)
        comparison.run()
    return int(comparison.failed)


if __name__ == "__main__":
    sys.exit(main())
