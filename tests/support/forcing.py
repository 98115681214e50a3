"""Forces a problem down a route that the tuner might not choose."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import jax
import numpy as np

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.gpu import Gpu, local_gpu
from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.fusion.patterns import resizes, upsampling, views
from jax_cudnn_ops.ops import primitive
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.routes import direct, kernels, tensor_core
from jax_cudnn_ops.tuning import selection, variants
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults, try_plan
from jax_cudnn_ops.tuning.variants import find_variants

from support import handlers, pick

# It offers the most tilings.
OPTIONS = Options(selection="exhaustive", cache_dir=None)
SOME_GPU = Gpu(None, 0, "", 90)


def ways_of(problem):
    """By a route's name and a rewrite's, or None: the route, and the shortest variant for both."""
    ways = {}
    for variant in sorted(find_variants(problem, OPTIONS), key=lambda v: len(v.rewrites)):
        for route, rewrite in itertools.product(variant.routes, (None, *variant.rewrites)):
            ways.setdefault((route.name, rewrite), (route, variant))
    return ways


def every_candidate(problem, gpu):
    """Each call that the problem could come to, beside the problem if a route runs it."""
    if selection.left_to_xla(problem, OPTIONS):
        return
    for variant in find_variants(problem, OPTIONS):
        for route in variant.routes:
            final, is_ours = variant.problem, route.name != "cudnn"
            for candidate in route.candidates(final, OPTIONS, gpu if is_ours else None):
                yield final, candidate.call(final, OPTIONS)
        yield from ((None, postprocess.call) for postprocess in variant.postprocesses)


def forced_choice(route, variant, rng, options=OPTIONS):
    """One of the route's candidates for the variant, or None if it has none here."""
    problem, gpu = variant.problem, local_gpu()
    if route.name != "cudnn":
        offered = route.propose(problem, options, SOME_GPU)
        settings = pick(rng, *offered) if offered else None
    elif gpu is None:
        settings = None if problem.dtype == "int8" else {}
    else:
        offered = route.candidates(problem, Options(), gpu)
        plans = ((c.settings, try_plan(problem, c, gpu, options, Faults())) for c in offered)
        settings = next(({**s, "workspace": p.workspace_bytes} for s, p in plans if p), None)
    if settings is None:
        return None
    return Choice(route.name, "forced", variant.rewrites, {"workspace": 0, **settings})


def at_random(rng):
    """Where nothing can be timed, takes any route, rewrite and candidate in place of the first."""

    def choose(variants, options):
        ways = [(route, variant) for variant in variants for route in variant.routes]
        # Without this, the many ways to cuDNN would crowd out the few to our kernels.
        favoured = pick(rng, *sorted({route.name for route, _ in ways}))
        order = sorted(rng.permutation(len(ways)), key=lambda i: ways[i][0].name != favoured)
        choices = filter(None, (forced_choice(*ways[i], rng, options) for i in order))
        return next(
            (c for c in choices if c.settings["workspace"] <= options.workspace_limit), None
        )

    return mock.patch.object(selection, "ahead_of_time", choose)


def _with_any_gpu(route):
    return replace(
        route, propose=lambda p, options, gpu: route.propose(p, options, gpu or SOME_GPU)
    )


@contextlib.contextmanager
def only(route):
    """Leaves convolutions one route, however small they are."""
    with (
        mock.patch.object(variants, "_routes", return_value=[_with_any_gpu(route)]),
        mock.patch.object(Convolution, "is_tiny", False),
    ):
        yield


@contextlib.contextmanager
def on_own_kernels():
    """Has our kernels run all that they take, and so with all of it fused."""
    routes = variants._routes

    def own(problem, options):
        if not isinstance(problem, Convolution):
            return routes(problem, options)
        return [
            replace(_with_any_gpu(r), excels=lambda _: True)
            for r in (direct.ROUTE, tensor_core.ROUTE)
        ]

    with (
        mock.patch.object(variants, "_routes", own),
        mock.patch.object(Convolution, "is_tiny", False),
        jco.options(selection="heuristic"),
    ):
        yield


@contextlib.contextmanager
def fusing_at_any_size():
    """`optimize` leaves small tensors to XLA, and tests can afford no others."""
    with (
        mock.patch.object(resizes, "FEWEST_ELEMENTS_A_FACTOR", 0),
        mock.patch.object(upsampling, "_MOST_SHARE_OF_PRODUCTS", 1),
        mock.patch.object(views, "FEWEST_BYTES", 0),
        mock.patch.object(tensor_core, "competes", return_value=True),
        mock.patch.object(kernels, "FEWEST_LEADING_BYTES", 0),
    ):
        yield


def in_every_way(fn, *args):
    """Runs `fn` until each of its problems has taken each route and rewrite that accepts it.

    Returns the results of every run. Without a GPU, the host's handlers do the work.
    """
    rng, choices, results = np.random.default_rng(0), {}, []

    def choose(problem, options, slicing, *_):
        problem = problem.one_slice(slicing)
        if problem not in choices:
            ways = {(r.name, v.rewrites): (r, v) for r, v in ways_of(problem).values()}
            choices[problem] = [c for way in ways.values() if (c := forced_choice(*way, rng))]
        return choices[problem][len(results) % len(choices[problem])]

    with mock.patch.object(primitive, "choose", choose), handlers() as handler_runs:
        while not results or len(results) < max(map(len, choices.values())):
            before = handler_runs()
            results.append(jax.device_get(jax.jit(lambda *arrays: fn(*arrays))(*args)))
            assert handler_runs() > before
    return results
