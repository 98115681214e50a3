"""The routes to a result, and what is left to XLA on purpose."""

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.problem import ACTIVATIONS, Pooling, Problem, SameShape, Unpooling
from jax_cudnn_ops.routes import (
    cudnn_convolution,
    cudnn_pooling,
    cudnn_same_shape,
    kernel_banded,
    kernel_convolution,
    kernel_pooling,
    kernel_softmax,
)
from jax_cudnn_ops.routes.route import Route

# In order of preference, after those that excel at a problem. That decides where nothing is timed.
ROUTES = (
    kernel_pooling.ROUTE,
    kernel_softmax.ROUTE,
    cudnn_convolution.ROUTE,
    kernel_banded.ROUTE,
    kernel_convolution.ROUTE,
    cudnn_pooling.ROUTE,
    cudnn_same_shape.ROUTE,
)
GLOBAL_POOL = "XLA fuses a global pool, as a plain reduction"


def routes_for(problem: Problem, options: Options) -> list[Route]:
    return [
        route
        for route in ROUTES
        if isinstance(problem, route.serves) and options.route in ("auto", route.name)
    ]


def left_to_xla(problem: Problem, options: Options) -> str | None:
    """Why XLA should run a problem even if a route could. A custom call ends XLA's fusion."""
    if options.route == "reference":
        return "route='reference'"
    if problem.is_empty:
        return "there is nothing to compute"
    if isinstance(problem, Unpooling):
        return "it is a scatter, which XLA runs"
    if options.route != "auto" or problem.is_symbolic:
        return None
    match problem:
        case SameShape(function=function) if function in ACTIVATIONS:
            return "XLA fuses an activation with its neighbours"
        case SameShape(kind="tangent"):
            return "XLA fuses this forward-mode derivative"
        case SameShape(function="lrn", channels_last=True):
            return "XLA needs no change of layout for a channels-last LRN"
        case SameShape(function="softmax" | "log_softmax") if not kernel_softmax.suits(problem):
            return "XLA fuses a softmax along a long or innermost axis"
        case Pooling(mode="avg") | Pooling(kind="forward") if problem.is_global:
            return GLOBAL_POOL
    return None
