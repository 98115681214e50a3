"""Times a problem's candidates, gives up early on slow ones, and checks the winner."""

import dataclasses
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
from jax_cudnn_ops.routes.own_kernels import ensure_compiled
from jax_cudnn_ops.routes.route import Route
from jax_cudnn_ops.tuning.bench import Bench, make_plan
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.variants import Variant

# Under "autotune", a variant's remaining candidates are dropped after this long.
_SECONDS_A_VARIANT = 0.5
# Convolutions of this many multiplications are first run on a fraction of their data.
_PROBE_FROM_PRODUCTS = 10**8
_PROBE_FRACTION = 16
# Candidates within this factor of the fastest are timed again, with care.
_CLOSE = 1.2
_MOST_FINALISTS = 5
_ROUNDS = 5
_MICROSECONDS_A_ROUND = 300
_MOST_WITNESSES = 3
# What XLA's copies achieve on a recent data-centre GPU. It prices a rewrite's extra traffic.
_BYTES_A_MICROSECOND = 2.5e6


@dataclasses.dataclass
class _Runner:
    route: Route
    settings: Attributes
    plan: extension.Plan
    time_us: float = math.inf

    def is_independent_of(self, other: "_Runner") -> bool:
        """Different knobs of one engine would share its faults."""
        engines = self.settings.get("engine"), other.settings.get("engine")
        return self is not other and (None in engines or engines[0] != engines[1])


def try_plan(
    route: Route, problem: Problem, settings: Attributes, gpu: Gpu, options: Options
) -> extension.Plan | None:
    """A candidate's plan, unless it cannot be built or needs too much workspace."""
    try:
        plan = make_plan(route.call(problem, options, settings), gpu, options)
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
        runners = sorted(self._time_once(time_to_beat), key=lambda runner: runner.time_us)
        if not runners or runners[0].time_us > _CLOSE * time_to_beat:
            return None
        close = [runner for runner in runners if runner.time_us <= _CLOSE * runners[0].time_us]
        self._time_with_care(close[:_MOST_FINALISTS])
        runners.sort(key=lambda runner: runner.time_us)
        return next((runner for runner in runners if self._is_confirmed(runner, runners)), None)

    def _compile_kernels(self) -> None:
        problem, options = self._variant.problem, self._options
        with ThreadPoolExecutor() as pool:
            for route, settings in self._entries:
                if route.name == "kernel":  # A failure shows again when the plan is made.
                    call = route.call(problem, options, settings)
                    pool.submit(ensure_compiled, call, self._gpu.architecture, options)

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
        exhaustive = self._options.selection == "exhaustive"
        probe = _probe_of(problem)
        deadline = math.inf if exhaustive else time.monotonic() + _SECONDS_A_VARIANT
        timed: list[_Runner] = []
        # Shown on a terminal only.
        for route, settings in tqdm(self._entries, f"tuning {problem}", leave=False, disable=None):
            has_witness = any(runner.is_independent_of(timed[0]) for runner in timed)
            if has_witness and time.monotonic() > deadline:
                return
            if probe and has_witness:
                trial = self._time(route, probe, settings)
                if trial and trial.time_us > time_to_beat:
                    continue
            if runner := self._time(route, problem, settings):
                time_to_beat = min(time_to_beat, runner.time_us)
                timed.append(runner)
                yield runner

    def _time_with_care(self, finalists: Sequence[_Runner]) -> None:
        launches = min(math.ceil(_MICROSECONDS_A_ROUND / max(finalists[0].time_us, 1)), 20)
        # There and back, so that a drifting clock favours nobody.
        times: list[list[float]] = [[] for _ in finalists]
        for at in (*range(len(finalists)), *reversed(range(len(finalists)))):
            times[at] += self._bench.time(finalists[at].plan, launches, _ROUNDS)
        for finalist, rounds in zip(finalists, times):
            finalist.time_us = statistics.median(rounds)

    def _is_confirmed(self, runner: _Runner, runners: Sequence[_Runner]) -> bool:
        witnesses: list[_Runner] = []
        for other in runners:
            if all(other.is_independent_of(known) for known in (runner, *witnesses)):
                witnesses.append(other)
        # A lone candidate is compared with itself, which still shows what it leaves unwritten.
        witnesses = witnesses[:_MOST_WITNESSES] or [runner]
        return any(self._bench.agree(runner.plan, witness.plan) for witness in witnesses)


def race(variants: Sequence[Variant], gpu: Gpu, options: Options) -> Choice | None:
    """The fastest confirmed candidate, counting the traffic that its rewrites add."""
    best, best_cost = None, math.inf
    for variant in variants:
        if best and variant.last_resorts and options.selection != "exhaustive":
            break
        overhead = variant.traffic / _BYTES_A_MICROSECOND
        floor = sum(tensor.nbytes for tensor in variant.problem.tensors) / _BYTES_A_MICROSECOND / 2
        if overhead + floor >= best_cost:
            continue
        winner = _Heat(variant, gpu, options).winner(best_cost - overhead)
        if winner and winner.time_us + overhead < best_cost:
            settings = {**winner.settings, "workspace": winner.plan.workspace_bytes}
            time_us = round(winner.time_us, 2)
            best = Choice(winner.route.name, "fastest timed", variant.rewrites, settings, time_us)
            best_cost = winner.time_us + overhead
    return best
