"""A stand-in for cuDNN and timing, so that the tuner's decisions can be tested anywhere."""

import dataclasses
import math
import types
from concurrent.futures import Future

import jax

import jax_cudnn_ops as jco
from jax_cudnn_ops import _extension as extension
from jax_cudnn_ops.core.gpu import Gpu
from jax_cudnn_ops.tuning import heuristic, selection, timing


@dataclasses.dataclass
class Engine:
    time_us: float
    workspace_bytes: int = 0
    answer: str = "right"
    builds: bool = True
    compiles: bool = False
    launches: float = math.inf  # How often it can be timed before it fails.


class FakeGpu:
    """`engines` are ranked in order, and numbered by their place."""

    def __init__(self, monkeypatch):
        self.engines = [Engine(30), Engine(10), Engine(20)]
        self.timed = []  # (engine, batch)
        self.compiled = []  # Calls.
        self.has_room = True
        self.gpu = Gpu(jax.devices("cpu")[0], 0, "Fake GPU", 90, 91900)
        monkeypatch.setattr(selection, "local_gpu", lambda: self.gpu)
        monkeypatch.setattr(extension, "rank_engines", self._rank)
        monkeypatch.setattr(extension, "plan", self._plan)
        monkeypatch.setattr(selection, "free_bytes", lambda gpu: 2**20)
        monkeypatch.setattr(selection, "ensure_compiled", lambda *_: None)
        for module in (timing, heuristic):
            monkeypatch.setattr(module, "Bench", self._bench)
        monkeypatch.setattr(timing, "start_compiling", self._compile)

    def _compile(self, call, gpu):
        self.compiled.append(call)
        done = Future()
        done.set_result(None)
        return done

    def _rank(self, ordinal, attributes, exhaustive):
        return [
            types.SimpleNamespace(id=i, knobs=[], compiles_at_run_time=engine.compiles)
            for i, engine in enumerate(self.engines)
        ]

    def _plan(self, ordinal, family, attributes):
        engine = self.engines[attributes["engine"]]
        if not engine.builds:
            raise jco.CudnnError("not supported")
        return types.SimpleNamespace(
            **vars(engine), id=attributes["engine"], batch=attributes["image"][0]
        )

    def _bench(self, problem, gpu):
        if not self.has_room:
            raise selection.NoRoomError

        def time(plan, launches=1, rounds=1):
            if sum(number == plan.id for number, _ in self.timed) >= plan.launches:
                raise jco.CudnnError("execution failed")
            self.timed.append((plan.id, plan.batch))
            return [plan.time_us * plan.batch / problem.batch] * rounds

        def agree(first, second):
            if "fails" in (first.answer, second.answer):
                (first if first.answer == "fails" else second).launches = 0
                raise jco.CudnnError("execution failed")
            return first.answer == second.answer

        return types.SimpleNamespace(time=time, agree=agree)
