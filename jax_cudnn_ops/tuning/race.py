"""Times a problem's candidates, gives up early on slow ones, and checks the winner."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.errors import CudnnError, OutOfMemoryError
from jax_cudnn_ops.ffi import Attributes, extension
from jax_cudnn_ops.gpu import Gpu
from jax_cudnn_ops.problem import Convolution, Problem
from jax_cudnn_ops.routes.route import Route
from jax_cudnn_ops.tuning.bench import Bench
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.variants import Variant

# Under "autotune": when a variant's remaining candidates are dropped, and a problem's variants.
_SECONDS_A_VARIANT = 0.7
_SECONDS_A_PROBLEM = 0.9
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
_MOST_WITNESSES = 3
# What XLA's copies achieve on a recent data-centre GPU. It prices a rewrite's extra traffic.
_BYTES_A_MICROSECOND = 2.5e6
_MICROSECONDS_A_REWRITE = 2  # For the launch of its kernel.


@dataclasses.dataclass(eq=False)
class _Runner:
    route: Route
    settings: Attributes
    plan: extension.Plan
    time_us: float = math.inf

    def is_independent_of(self, other: "_Runner") -> bool:
        """Different knobs of one engine would share its faults."""
        engines = self.settings.get("engine"), other.settings.get("engine")
        return self is not other and (None in engines or engines[0] != engines[1])


def _by_time(runner: _Runner) -> float:
    return runner.time_us


def _deadline(seconds: float, options: Options) -> float:
    return math.inf if options.selection == "exhaustive" else time.monotonic() + seconds


def try_plan(
    route: Route, problem: Problem, settings: Attributes, gpu: Gpu, options: Options
) -> extension.Plan | None:
    """A candidate's plan, unless it cannot be built or needs too much workspace."""
    try:
        plan = extension.plan(gpu.ordinal, *route.call(problem, options, settings))
    except OutOfMemoryError:
        raise
    except CudnnError:
        return None
    return plan if plan.workspace_bytes <= options.workspace_limit else None


def _probe_of(problem: Problem) -> Problem | None:
    """A fraction of a large convolution. A running kernel cannot be stopped; some take seconds."""
    if not isinstance(problem, Convolution):
        return None
    products = problem.output_tensor.size * math.prod(problem.filter_tensor.shape[1:])
    if products < _PROBE_FROM_PRODUCTS:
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


class _Heat:
    """The race among one variant's candidates."""

    def __init__(self, variant: Variant, gpu: Gpu, options: Options) -> None:
        self._variant, self._gpu, self._options = variant, gpu, options
        # Those whose probe was too slow to go on. They can still serve as witnesses.
        self._dropped: list[_Runner] = []
        self._entries = [
            (route, settings)
            for route in variant.routes
            for settings in route.candidates(variant.problem, options, gpu)
        ]

    def winner(self, time_to_beat: float) -> _Runner | None:
        if not self._entries:
            return None
        self._compile_kernels()
        self._bench = Bench(self._variant.problem, self._gpu, self._options)
        runners = sorted(self._time_once(time_to_beat), key=_by_time)
        if not runners or runners[0].time_us > _CLOSE * time_to_beat:
            return None
        close = [runner for runner in runners if runner.time_us <= _CLOSE * runners[0].time_us]
        self._time_with_care(close[:_MOST_FINALISTS])
        runners.sort(key=_by_time)
        return next((runner for runner in runners if self._is_confirmed(runner, runners)), None)

    def _compile_kernels(self) -> None:
        problem, options = self._variant.problem, self._options
        with ThreadPoolExecutor() as pool:
            for route, settings in self._entries:
                if route.name == "kernel":  # A failure shows again when the plan is made.
                    call = route.call(problem, options, settings)
                    pool.submit(extension.compile_kernel, call.attributes, self._gpu.architecture)

    def _time(self, route: Route, problem: Problem, settings: Attributes) -> _Runner | None:
        plan = try_plan(route, problem, settings, self._gpu, self._options)
        try:
            return _Runner(route, settings, plan, *self._bench.time(plan)) if plan else None
        except OutOfMemoryError:
            raise
        except CudnnError:
            return None  # Some engines only find out at launch that they cannot run.

    def _time_once(self, time_to_beat: float) -> Iterator[_Runner]:
        problem = self._variant.problem
        probe = _probe_of(problem)
        deadline = _deadline(_SECONDS_A_VARIANT, self._options)
        tried: list[_Runner] = []
        hopeless: set[object] = set()
        # Shown on a terminal only.
        for route, settings in tqdm(self._entries, f"tuning {problem}", leave=False, disable=None):
            if time.monotonic() > deadline and any(r.is_independent_of(tried[0]) for r in tried):
                return
            given_up = len(hopeless) >= _MOST_HOPELESS and not settings.get("compiles")
            if given_up or settings.get("engine", -1) in hopeless:
                continue
            # An engine that compiles would have to do so twice.
            worth_probing = time_to_beat < math.inf and not settings.get("compiles")
            runner = self._time(route, probe, settings) if probe and worth_probing else None
            # A short run's time is mostly fixed cost, so its fraction proves less.
            if runner and runner.time_us > min(time_to_beat, time_to_beat / 4 + _FIXED_COST_US):
                self._dropped.append(runner)
            elif runner := self._time(route, problem, settings):
                time_to_beat = min(time_to_beat, runner.time_us)
                yield runner
            if runner:
                tried.append(runner)
                limit = time_to_beat * (1 if runner in self._dropped else _HOPELESS)
                if runner.time_us > limit and self._options.selection != "exhaustive":
                    hopeless.add(settings.get("engine"))

    def _time_with_care(self, finalists: Sequence[_Runner]) -> None:
        launches = min(math.ceil(_MICROSECONDS_A_ROUND / max(finalists[0].time_us, 1)), 20)
        rounds = min(
            math.ceil(_MICROSECONDS_A_FINALIST / max(finalists[0].time_us, 1)), _MOST_ROUNDS
        )
        # There and back, so that a drifting clock favours nobody.
        times: list[list[float]] = [[] for _ in finalists]
        for at in (*range(len(finalists)), *reversed(range(len(finalists)))):
            times[at] += self._bench.time(finalists[at].plan, launches, rounds)
        for finalist, measured in zip(finalists, times):
            finalist.time_us = statistics.median(measured)

    def _witnesses(self, runner: _Runner, runners: Sequence[_Runner]) -> Iterator[extension.Plan]:
        """The plans of candidates independent of `runner` and of each other, the fastest first."""
        known = [runner]
        for other in (*runners, *sorted(self._dropped, key=_by_time)):
            if all(map(other.is_independent_of, known)):
                if other in self._dropped:
                    other = self._time(other.route, self._variant.problem, other.settings) or other
                if other not in self._dropped:
                    known.append(other)
                    yield other.plan
        if known == [runner]:
            yield runner.plan  # Compared with itself, it still shows what it leaves unwritten.

    def _is_confirmed(self, runner: _Runner, runners: Sequence[_Runner]) -> bool:
        witnesses = itertools.islice(self._witnesses(runner, runners), _MOST_WITNESSES)
        return any(self._bench.agree(runner.plan, witness) for witness in witnesses)


def race(variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice | None:
    """The fastest confirmed candidate, counting the traffic that its rewrites add."""
    best, best_cost = None, math.inf
    deadline = _deadline(_SECONDS_A_PROBLEM, options)
    for variant in variants:
        # An engine that compiles is specialised to the problem, and other variants rarely beat it.
        settled = best and (
            variant.last_resorts or best.settings.get("compiles") or time.monotonic() > deadline
        )
        if settled and options.selection != "exhaustive":
            break
        overhead = variant.traffic / _BYTES_A_MICROSECOND
        overhead += _MICROSECONDS_A_REWRITE * len(variant.rewrites)
        floor = (
            sum(tensor.nbytes for tensor in variant.problem.tensors) / _BYTES_A_MICROSECOND / 1.5
        )
        if overhead + floor >= best_cost:
            continue
        winner = _Heat(variant, gpu, options).winner(best_cost - overhead)
        if winner and winner.time_us + overhead < best_cost:
            settings = {**winner.settings, "workspace": winner.plan.workspace_bytes}
            time_us = round(winner.time_us, 2)
            best = Choice(winner.route.name, "fastest timed", variant.rewrites, settings, time_us)
            best_cost = winner.time_us + overhead
    return best
