"""Runs a batch of workgroups to its end: branches part waves, and common addresses rejoin them."""

from collections import defaultdict
from typing import Literal

import numpy as np

from hlocc.emulator.decoder import Code
from hlocc.emulator.faults import Fault
from hlocc.emulator.isa import Stop
from hlocc.emulator.waves import Waves, join

# Between barriers, a workgroup's waves run in step, or one after another from the first or from the last.
WaveOrder = Literal["together", "forward", "reverse"]
_MAX_POLLS = 1000  # between two barriers


class Scheduler:
    def __init__(self, code: Code, waves_per_workgroup: int, order: WaveOrder, is_cooperative: bool) -> None:
        self._is_cooperative = is_cooperative
        self.pc = 0  # of the instruction that ran last
        self._code, self._count, self._order = code, waves_per_workgroup, order

    def run(self, batch: Waves) -> None:
        ready, total = [batch], len(batch.threads)
        while ready:
            waiting = self._run_all_to_barrier(ready)
            self._check_all_arrived(waiting, total)
            batch.lds.pass_barrier()
            ready = waiting

    def _run_all_to_barrier(self, ready: list[Waves]) -> list[Waves]:
        """A wave that sleeps is polling memory, so it runs again once all others have had their turn."""
        waiting: list[Waves] = []
        for _ in range(_MAX_POLLS):
            stopped = [each for turn in self._turns(ready) for each in self._run_to_stop(turn)]
            waiting += [waves for waves, stop in stopped if stop is Stop.BARRIER]
            ready = [waves for waves, stop in stopped if stop is Stop.SLEEP]
            if not ready:
                return waiting
            if not self._is_cooperative:
                raise self._stuck(ready[0], "waits for another workgroup, and the launch is not cooperative")
        raise self._stuck(ready[0], "waits for a write that no other wave makes")

    def _stuck(self, waves: Waves, why: str) -> Fault:
        self.pc = waves.pc - 4
        return Fault(f"this wave {why}", int(waves.threads[0, 0]))

    def _turns(self, ready: list[Waves]) -> list[list[Waves]]:
        if self._order == "together":
            return [ready]
        turns: list[list[Waves]] = [[] for _ in range(self._count)]
        for waves in ready:
            positions = waves.threads[:, 0] // waves.size % self._count
            for position in np.unique(positions):
                turns[position].append(waves.select(positions == position))
        return turns if self._order == "forward" else turns[::-1]

    def _run_to_stop(self, ready: list[Waves]) -> list[tuple[Waves, Stop]]:
        """The waves furthest behind run first, which lets them catch up with the others."""
        pending: dict[tuple[int, int], list[Waves]] = defaultdict(list)
        stopped = []
        for waves in ready:
            pending[waves.pc, waves.mode].append(waves)
        while pending:
            waves = join(pending.pop(min(pending)))
            outcome = self._advance(waves, min(pending)[0] if pending else 1 << 64)
            if outcome is None:
                pending[waves.pc, waves.mode].append(waves)
            elif isinstance(outcome, Stop):
                stopped.append((waves, outcome))
            else:
                for target in np.unique(outcome):
                    part = waves.select(outcome == target)
                    part.pc = int(target)
                    pending[part.pc, part.mode].append(part)
        return stopped

    def _advance(self, waves: Waves, until: int) -> Stop | np.ndarray | None:
        code, pc = self._code, waves.pc
        try:
            while True:
                step, size = code[pc]
                waves.pc = pc + size
                outcome = step(waves)
                if outcome is not None or waves.pc >= until:
                    return outcome
                pc = waves.pc
        except Fault as fault:
            self.pc = pc
            if fault.thread is None:
                fault.thread = int(waves.threads[0, 0])
            raise

    def _check_all_arrived(self, waiting: list[Waves], total: int) -> None:
        if sum(len(waves.threads) for waves in waiting) in (0, total):
            return
        barriers: np.ndarray = np.zeros(total, np.int64)
        for waves in waiting:
            barriers[waves.threads[:, 0] // waves.size] = waves.pc - 4
        barriers = barriers.reshape(-1, self._count)
        absent = (barriers == 0) & barriers.any(axis=1, keepdims=True)
        if absent.any():
            wave = int(absent.argmax())
            self.pc = int(barriers[wave // self._count].max())
            raise Fault(
                "this wave ended without reaching a barrier at which others wait", wave * waiting[0].size
            )
