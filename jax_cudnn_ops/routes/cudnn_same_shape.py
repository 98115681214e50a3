"""Softmax, LRN and activations on cuDNN."""

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import Attributes, Call
from jax_cudnn_ops.problem import ACTIVATIONS, SameShape
from jax_cudnn_ops.routes.route import Route, first_reason, fixed_function_limits


def _refusal(problem: SameShape, options: Options) -> str | None:
    reasons = fixed_function_limits(problem)
    if problem.function == "lrn":
        reasons |= {
            "cuDNN's LRN takes a size up to 16": problem.size > 16,
            "cuDNN's LRN takes k from 1e-5": problem.k < 1e-5,
            "cuDNN's LRN takes beta from 0.01": problem.beta < 0.01,
            "cuDNN centres an even LRN window differently": problem.size % 2 == 0
            and not problem.leans_forward,
            "cuDNN's LRN is channels-first": problem.channels_last,
            "cuDNN's LRN squares 16-bit values in 16 bits": problem.dtype
            in ("float16", "bfloat16"),
        }
    return first_reason(reasons)


def _describe(problem: SameShape, options: Options, settings: Attributes) -> Call:
    attributes: Attributes = {
        "function": problem.function,
        "gradient": int(problem.kind == "gradient"),
        "dtype": problem.dtype,
        "shape": [*problem.around_axis, 1],
    }
    if problem.function == "lrn":
        lrn = {"size": problem.size, "alpha": problem.alpha, "beta": problem.beta, "k": problem.k}
        return Call("lrn", {**attributes, **lrn})
    return Call("activation" if problem.function in ACTIVATIONS else "softmax", attributes)


ROUTE = Route("cudnn", SameShape, _refusal, _describe)
