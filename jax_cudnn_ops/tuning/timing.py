"""Times one variant's candidates, and gives up early on slow ones."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence

from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Candidate, Origin
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.compiled_code import compile_within
from jax_cudnn_ops.tuning.faults import Fault, Faults, try_plan
from jax_cudnn_ops.tuning.variants import Variant
from jax_cudnn_ops.tuning.verification import is_right

# Under "autotune", when a library's remaining candidates are dropped. Compiling does not count.
_SECONDS_A_VARIANT = 0.7
# A library's compiler has until the deadline, and at least this long. Even where nothing else can
# run, it is not awaited for longer past the deadline than the second.
_SECONDS_TO_COMPILE, _SECONDS_OVERDUE = 2, 3
_FIXED_COST_US = 200
# A candidate this many times slower than the best also rules out others with the same code.
_HOPELESS = 8
# After this many such candidates, those that their library ranks lower still are not tried.
_MOST_HOPELESS = 2
# Candidates within this factor of the fastest are timed again, with care, unless they are so slow
# that one run says enough.
_CLOSE, _SLOW_US = 1.2, 20_000
_MOST_FINALISTS = 5
_MOST_ROUNDS = 5
_MICROSECONDS_A_FINALIST = 5000
_MICROSECONDS_A_ROUND = 300


@dataclasses.dataclass(eq=False)
class Timed:
    candidate: Candidate
    plan: extension.Plan
    time_us: float


def _by_time(timed: Timed) -> float:
    return timed.time_us


class _Pruning:
    """Says which of a library's remaining candidates are still worth starting."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._hopeless: set[object] = set()

    def allows(self, candidate: Candidate) -> bool:
        return candidate.origin is Origin.OWN_KERNEL or not (
            self._seconds > _SECONDS_A_VARIANT
            or (len(self._hopeless) >= _MOST_HOPELESS and candidate.origin is Origin.PRECOMPILED)
            or candidate.code in self._hopeless
        )

    def spend(self, candidate: Candidate, seconds: float, is_hopeless: bool) -> None:
        self._seconds += seconds * (candidate.origin is Origin.PRECOMPILED)
        if is_hopeless and candidate.origin is not Origin.OWN_KERNEL:
            self._hopeless.add(candidate.code)


class Timer:
    """Finds the fastest right candidate of one variant. It starts none after `deadline`."""

    def __init__(
        self, variant: Variant, gpu: Gpu, options: Options, faults: Faults, deadline: float
    ) -> None:
        self._problem, self._gpu, self._options, self._faults = (
            variant.problem,
            gpu,
            options,
            faults,
        )
        self._deadline = deadline
        self._candidates = self._compiled(list(variant.candidates(options, gpu)))

    def _compiled(self, candidates: list[Candidate]) -> list[Candidate]:
        """Without those of our kernels that are not ready in time."""
        ours = [each for each in candidates if each.origin is Origin.OWN_KERNEL]
        if not ours:
            return candidates
        calls = [each.call(self._problem, self._options) for each in ours]
        # A library's candidates need some of the time that is left, in case none of ours is ready.
        seconds = (self._deadline - time.monotonic()) * (1 if ours == candidates else 0.75)
        done = compile_within(seconds, calls, self._gpu)
        late = [each for each, is_done in zip(ours, done) if not is_done]
        for candidate in late:
            self._faults.note(self._problem, candidate, Fault.SLOW, f"it had {seconds:.1f} s")
        return [each for each in candidates if each not in late]

    def winner(self, time_to_beat: float) -> Timed | None:
        while self._candidates:
            self._bench = Bench(self._problem, self._gpu)
            ranked = sorted(self._time_once(time_to_beat), key=_by_time)
            if not ranked or ranked[0].time_us > _CLOSE * time_to_beat:
                return None
            if ranked[0].time_us < _SLOW_US:
                close = [timed for timed in ranked if timed.time_us <= _CLOSE * ranked[0].time_us]
                self._time_with_care(close[:_MOST_FINALISTS])
            # A check may have to wait for its reference, so only what would win gets one.
            faster = [timed for timed in ranked if timed.time_us < time_to_beat]
            failed = [timed for timed in ranked if timed.time_us == math.inf]
            if not (faster or failed):
                return None
            if winner := self._first_right(sorted(faster, key=_by_time)):
                return winner
            # They were all wrong, so they were no reason to drop the others.
            tried = [timed.candidate for timed in ranked]
            self._candidates = [each for each in self._candidates if each not in tried]
        return None

    def _time(self, problem: Problem, candidate: Candidate, has_rival: bool) -> Timed | None:
        # A candidate may refuse a fraction, and yet run the problem.
        faults = self._faults if problem is self._problem else Faults()
        seconds = None
        if candidate.origin is Origin.LIBRARY_JIT:
            left = self._deadline - time.monotonic()
            is_needed = not has_rival and candidate is self._candidates[-1]
            wanted = math.inf if is_needed else max(left, _SECONDS_TO_COMPILE)
            seconds = max(min(wanted, left + _SECONDS_OVERDUE), 0)
        plan = try_plan(problem, candidate, self._gpu, self._options, faults, seconds)
        if plan is None:
            return None
        with faults.skipping(problem, candidate, Fault.RUN):
            return Timed(candidate, plan, self._bench.time(plan)[0])
        return None

    def _time_again(self, timed: Timed, launches: int, rounds: int) -> list[float]:
        with self._faults.skipping(self._problem, timed.candidate, Fault.RUN):
            return self._bench.time(timed.plan, launches, rounds)
        return [math.inf]

    def _time_once(self, time_to_beat: float) -> Iterator[Timed]:
        problem, fraction, pruning = self._problem, self._problem.fraction(), _Pruning()
        is_exhaustive = self._options.selection == "exhaustive"
        for candidate in self._candidates:
            start, has_rival = time.monotonic(), time_to_beat < math.inf
            if has_rival and start > self._deadline:
                return
            if candidate.route.least_us(problem, self._gpu.hardware) >= time_to_beat:
                continue
            if has_rival and not is_exhaustive and not pruning.allows(candidate):
                continue
            # A running kernel cannot be stopped, so it is first tried on a fraction of the data.
            # What compiles would have to do so twice.
            is_probed = has_rival and candidate.origin is Origin.PRECOMPILED
            probe = self._time(fraction, candidate, has_rival) if fraction and is_probed else None
            # A short run's time is mostly fixed cost, so its fraction proves less.
            if probe and probe.time_us > min(time_to_beat, time_to_beat / 4 + _FIXED_COST_US):
                is_hopeless = probe.time_us > time_to_beat
            elif timed := self._time(problem, candidate, has_rival):
                time_to_beat = min(time_to_beat, timed.time_us)
                is_hopeless = timed.time_us > _HOPELESS * time_to_beat
                yield timed
            else:
                is_hopeless = False
            pruning.spend(candidate, time.monotonic() - start, is_hopeless)

    def _time_with_care(self, finalists: Sequence[Timed]) -> None:
        launches = min(math.ceil(_MICROSECONDS_A_ROUND / max(finalists[0].time_us, 1)), 20)
        rounds = min(
            math.ceil(_MICROSECONDS_A_FINALIST / max(finalists[0].time_us, 1)), _MOST_ROUNDS
        )
        # There and back, so that a drifting clock favours nobody.
        times: list[list[float]] = [[] for _ in finalists]
        for at in (*range(len(finalists)), *reversed(range(len(finalists)))):
            times[at] += self._time_again(finalists[at], launches, rounds)
        for finalist, measured in zip(finalists, times):
            finalist.time_us = math.inf if math.inf in measured else statistics.median(measured)

    def _first_right(self, ranked: Sequence[Timed]) -> Timed | None:
        del self._bench  # The check needs its device memory.
        context = self._problem, self._gpu, self._options, self._faults
        return next((timed for timed in ranked if is_right(timed.candidate, *context)), None)
