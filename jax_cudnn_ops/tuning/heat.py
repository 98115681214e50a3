"""Times one variant's candidates, and gives up early on slow ones."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tqdm import tqdm

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Convolution, Problem
from jax_cudnn_ops.routes import mending
from jax_cudnn_ops.routes.route import Route
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.compiled_code import start_compiling
from jax_cudnn_ops.tuning.faults import Fault, Faults, try_plan
from jax_cudnn_ops.tuning.variants import Variant
from jax_cudnn_ops.tuning.witnesses import Candidate, is_confirmed

# Under "autotune", when the remaining candidates are dropped. Compiling does not count.
_SECONDS_A_HEAT = 0.7
# Convolutions of this many multiplications are first run on a fraction of their data.
_PROBE_FROM_PRODUCTS = 10**8
_PROBE_FRACTION = 16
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
_MOST_WIDENED_ENTRIES = 10
# What XLA's copies achieve on a recent data-centre GPU. It prices a rewrite's extra traffic.
BYTES_A_MICROSECOND = 2.5e6

Entry = tuple[Route, Attributes]


@dataclasses.dataclass(eq=False)
class Runner(Candidate):
    time_us: float
    mending_us: float

    @property
    def cost_us(self) -> float:
        return self.time_us + self.mending_us


def _by_time(runner: Runner) -> float:
    return runner.cost_us


def _probe_of(problem: Problem) -> Problem | None:
    """A fraction of a large convolution. A running kernel cannot be stopped; some take seconds."""
    if not isinstance(problem, Convolution):
        return None
    if problem.products < _PROBE_FROM_PRODUCTS:
        return None
    batch = -(-problem.batch // _PROBE_FRACTION)
    kept = -(-problem.output[0] * problem.batch // (batch * _PROBE_FRACTION))
    dropped = min(max(problem.output[0] - kept, 0), (problem.image[0] - 1) // problem.stride[0])
    return dataclasses.replace(
        problem,
        batch=batch,
        output=(problem.output[0] - dropped, *problem.output[1:]),
        image=(problem.image[0] - dropped * problem.stride[0], *problem.image[1:]),
    )


def entries_of(variant: Variant, gpu: Gpu, options: Options) -> list[Entry]:
    # A widened problem has an ordinary shape, for which cuDNN ranks its engines well.
    is_widened = any(step.widens for step in variant.steps) and options.selection != "exhaustive"
    return [
        (route, settings)
        for route in variant.routes
        for settings in route.candidates(variant.problem, options, gpu)[
            : _MOST_WIDENED_ENTRIES if is_widened else None
        ]
    ]


def compile_entries(
    variant: Variant, entries: Sequence[Entry], gpu: Gpu, options: Options
) -> list[Future[None]]:
    calls = (route.call(variant.problem, options, settings) for route, settings in entries)
    return [start_compiling(call, gpu) for call in calls if call.family == "kernel"]


def _is_precompiled(settings: Attributes) -> bool:
    return "engine" in settings and not settings["compiles"]


class _Patience:
    """Says which of cuDNN's remaining engines are still worth starting."""

    def __init__(self, options: Options) -> None:
        self._is_endless = options.selection == "exhaustive"
        self._seconds = 0.0
        self._tried: list[Runner] = []
        self._hopeless: set[object] = set()

    def allows(self, settings: Attributes) -> bool:
        if self._is_endless or "engine" not in settings:
            return True
        has_witness = any(runner.is_independent_of(self._tried[0]) for runner in self._tried)
        return not (
            (self._seconds > _SECONDS_A_HEAT and has_witness)
            or (len(self._hopeless) >= _MOST_HOPELESS and _is_precompiled(settings))
            or settings["engine"] in self._hopeless
        )

    def spend(
        self, settings: Attributes, seconds: float, runner: Runner | None, limit_us: float
    ) -> None:
        self._seconds += seconds * _is_precompiled(settings)
        if runner:
            self._tried.append(runner)
            if runner.time_us > limit_us and "engine" in settings:
                self._hopeless.add(settings["engine"])


class Heat:
    """The race among one variant's candidates."""

    def __init__(self, variant: Variant, gpu: Gpu, options: Options, faults: Faults) -> None:
        self._variant, self._gpu, self._options, self._faults = variant, gpu, options, faults
        # Those whose probe was too slow to go on. They can still serve as witnesses.
        self._dropped: list[Runner] = []
        # While the bench is built, cuDNN ranks its engines, and the first time loads them.
        with ThreadPoolExecutor(1) as pool:
            bench = pool.submit(Bench, variant.problem, gpu)
            for repair in variant.mendings:
                start_compiling(mending.call_for(repair), gpu)
            self._entries = entries_of(variant, gpu, options)
            # A failure to compile shows again when the plan is made.
            wait(compile_entries(variant, self._entries, gpu, options))
        if self._entries:
            self._bench = bench.result()

    def winner(self, time_to_beat: float) -> Runner | None:
        if not self._entries:
            return None
        runners = sorted(self._time_once(time_to_beat), key=_by_time)
        if not runners or runners[0].time_us > _CLOSE * time_to_beat:
            return None
        close = [runner for runner in runners if runner.time_us <= _CLOSE * runners[0].time_us]
        self._time_with_care(close[:_MOST_FINALISTS])
        runners = sorted((runner for runner in runners if runner.time_us < math.inf), key=_by_time)
        return next((runner for runner in runners if self._is_confirmed(runner, runners)), None)

    def _time(self, route: Route, problem: Problem, settings: Attributes) -> Runner | None:
        # An engine may refuse a probe, and yet run the problem.
        faults = self._faults if problem is self._variant.problem else Faults()
        plan = try_plan(route, problem, settings, self._gpu, self._options, faults)
        if plan is None:
            return None
        mending_us = route.adds_zeros * mending.traffic(problem) / BYTES_A_MICROSECOND
        with faults.skipping(problem, settings, Fault.RUN):
            return Runner(route, settings, plan, self._bench.time(plan)[0], mending_us)
        return None

    def _time_again(self, runner: Runner, launches: int, rounds: int) -> list[float]:
        with self._faults.skipping(self._variant.problem, runner.settings, Fault.RUN):
            return self._bench.time(runner.plan, launches, rounds)
        return [math.inf]

    def _time_once(self, time_to_beat: float) -> Iterator[Runner]:
        problem = self._variant.problem
        probe, patience = _probe_of(problem), _Patience(self._options)
        # Shown on a terminal only.
        for route, settings in tqdm(self._entries, f"tuning {problem}", leave=False, disable=None):
            if not patience.allows(settings):
                continue
            start = time.monotonic()
            # What compiles would have to do so twice.
            worth_probing = _is_precompiled(settings) and time_to_beat < math.inf
            runner = self._time(route, probe, settings) if probe and worth_probing else None
            # A short run's time is mostly fixed cost, so its fraction proves less.
            if runner and runner.time_us > min(time_to_beat, time_to_beat / 4 + _FIXED_COST_US):
                self._dropped.append(runner)
            elif runner := self._time(route, problem, settings):
                time_to_beat = min(time_to_beat, runner.time_us)
                yield runner
            limit = time_to_beat * (1 if runner in self._dropped else _HOPELESS)
            patience.spend(settings, time.monotonic() - start, runner, limit)

    def _time_with_care(self, finalists: Sequence[Runner]) -> None:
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

    def _witnesses(self, runner: Runner, runners: Sequence[Runner]) -> Iterator[Runner]:
        """Candidates independent of `runner` and of each other, the fastest first."""
        known = [runner]
        for other in (*runners, *sorted(self._dropped, key=_by_time)):
            if all(map(other.is_independent_of, known)):
                if other in self._dropped:
                    other = self._time(other.route, self._variant.problem, other.settings) or other
                if other not in self._dropped:
                    known.append(other)
                    yield other

    def _is_confirmed(self, runner: Runner, runners: Sequence[Runner]) -> bool:
        witnesses = self._witnesses(runner, runners)
        return is_confirmed(runner, witnesses, self._variant.problem, self._bench, self._faults)
