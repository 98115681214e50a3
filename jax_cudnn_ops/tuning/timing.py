"""Times one variant's candidates, and gives up early on slow ones."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from tqdm import tqdm

from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.core.problem import Problem
from jax_cudnn_ops.core.route import Candidate, Origin
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.compiled_code import start_compiling
from jax_cudnn_ops.tuning.faults import Fault, Faults, try_plan
from jax_cudnn_ops.tuning.variants import Variant
from jax_cudnn_ops.tuning.verification import Built, is_confirmed

# Under "autotune", when the remaining candidates are dropped. Compiling does not count.
_SECONDS_A_VARIANT = 0.7
_FIXED_COST_US = 200
# A candidate this many times slower than the best also rules out its engine's other knobs.
_HOPELESS = 8
# After this many such engines, those that cuDNN ranks lower still are not tried.
_MOST_HOPELESS = 2
# Candidates within this factor of the fastest are timed again, with care.
_CLOSE = 1.2
_MOST_FINALISTS = 5
_MOST_ROUNDS = 5
_MICROSECONDS_A_FINALIST = 5000
_MICROSECONDS_A_ROUND = 300


@dataclasses.dataclass(eq=False)
class Timed(Built):
    time_us: float
    postprocess_us: float

    @property
    def cost_us(self) -> float:
        return self.time_us + self.postprocess_us


def _by_time(timed: Timed) -> float:
    return timed.cost_us


class _Pruning:
    """Says which of a library's remaining candidates are still worth starting."""

    def __init__(self, options: Options) -> None:
        self._is_endless = options.selection == "exhaustive"
        self._seconds = 0.0
        self._tried: list[Timed] = []
        self._hopeless: set[object] = set()

    def allows(self, candidate: Candidate) -> bool:
        if self._is_endless or candidate.origin is Origin.OWN_KERNEL:
            return True
        has_peer = any(timed.is_independent_of(self._tried[0]) for timed in self._tried)
        return not (
            (self._seconds > _SECONDS_A_VARIANT and has_peer)
            or (len(self._hopeless) >= _MOST_HOPELESS and candidate.origin is Origin.PRECOMPILED)
            or candidate.code in self._hopeless
        )

    def spend(
        self, candidate: Candidate, seconds: float, timed: Timed | None, limit_us: float
    ) -> None:
        self._seconds += seconds * (candidate.origin is Origin.PRECOMPILED)
        if timed:
            self._tried.append(timed)
            if timed.time_us > limit_us and candidate.origin is not Origin.OWN_KERNEL:
                self._hopeless.add(candidate.code)


class Timer:
    """Finds the fastest of one variant's candidates."""

    def __init__(self, variant: Variant, gpu: Gpu, options: Options, faults: Faults) -> None:
        self._variant, self._gpu, self._options, self._faults = variant, gpu, options, faults
        # Those whose probe was too slow to go on. They can still serve as peers.
        self._dropped: list[Timed] = []
        # While the bench is built, cuDNN ranks its engines, and the first time loads them.
        with ThreadPoolExecutor(1) as pool:
            bench = pool.submit(Bench, variant.problem, gpu)
            for postprocess in variant.postprocesses:
                start_compiling(postprocess.call, gpu)
            self._candidates = list(variant.candidates(options, gpu))
            ours = (each for each in self._candidates if each.origin is Origin.OWN_KERNEL)
            # A failure to compile shows again when the plan is made.
            wait([start_compiling(each.call(variant.problem, options), gpu) for each in ours])
        if self._candidates:
            self._bench = bench.result()

    def winner(self, time_to_beat: float) -> Timed | None:
        if not self._candidates:
            return None
        timings = sorted(self._time_once(time_to_beat), key=_by_time)
        if not timings or timings[0].time_us > _CLOSE * time_to_beat:
            return None
        close = [timed for timed in timings if timed.time_us <= _CLOSE * timings[0].time_us]
        self._time_with_care(close[:_MOST_FINALISTS])
        timings = sorted((timed for timed in timings if timed.time_us < math.inf), key=_by_time)
        return next((timed for timed in timings if self._is_confirmed(timed, timings)), None)

    def _time(self, problem: Problem, candidate: Candidate) -> Timed | None:
        # An engine may refuse a probe, and yet run the problem.
        faults = self._faults if problem is self._variant.problem else Faults()
        plan = try_plan(problem, candidate, self._gpu, self._options, faults)
        if plan is None:
            return None
        postprocess = candidate.route.postprocess(problem)
        traffic = postprocess.traffic if postprocess else 0
        postprocess_us = traffic / self._gpu.hardware.copied_bytes_a_microsecond
        with faults.skipping(problem, candidate, Fault.RUN):
            return Timed(candidate, plan, self._bench.time(plan)[0], postprocess_us)
        return None

    def _time_again(self, timed: Timed, launches: int, rounds: int) -> list[float]:
        with self._faults.skipping(self._variant.problem, timed.candidate, Fault.RUN):
            return self._bench.time(timed.plan, launches, rounds)
        return [math.inf]

    def _time_once(self, time_to_beat: float) -> Iterator[Timed]:
        problem = self._variant.problem
        probe, pruning = problem.fraction(), _Pruning(self._options)
        # Shown on a terminal only.
        for candidate in tqdm(self._candidates, f"tuning {problem}", leave=False, disable=None):
            if not pruning.allows(candidate):
                continue
            start = time.monotonic()
            # What compiles would have to do so twice.
            worth_probing = candidate.origin is Origin.PRECOMPILED and time_to_beat < math.inf
            timed = self._time(probe, candidate) if probe and worth_probing else None
            # A short run's time is mostly fixed cost, so its fraction proves less.
            if timed and timed.time_us > min(time_to_beat, time_to_beat / 4 + _FIXED_COST_US):
                self._dropped.append(timed)
            elif timed := self._time(problem, candidate):
                time_to_beat = min(time_to_beat, timed.time_us)
                yield timed
            limit = time_to_beat * (1 if timed in self._dropped else _HOPELESS)
            pruning.spend(candidate, time.monotonic() - start, timed, limit)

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

    def _peers(self, timed: Timed, timings: Sequence[Timed]) -> Iterator[Timed]:
        """Candidates independent of `timed` and of each other, the fastest first."""
        known = [timed]
        for other in (*timings, *sorted(self._dropped, key=_by_time)):
            if all(map(other.is_independent_of, known)):
                if other in self._dropped:
                    other = self._time(self._variant.problem, other.candidate) or other
                if other not in self._dropped:
                    known.append(other)
                    yield other

    def _is_confirmed(self, timed: Timed, timings: Sequence[Timed]) -> bool:
        peers = self._peers(timed, timings)
        return is_confirmed(timed, peers, self._variant.problem, self._bench, self._faults)
