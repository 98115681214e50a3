"""Whether a fused layer may be faster than its parts. If so, the tuner times both."""

from dataclasses import replace

from jax_cudnn_ops.core.options import Options
from jax_cudnn_ops.ops.convolution.cudnn_epilogue import cudnn_epilogue
from jax_cudnn_ops.ops.convolution.problem import Convolution
from jax_cudnn_ops.ops.convolution.rewrites.decomposition import as_circular_forward
from jax_cudnn_ops.ops.convolution.routes import direct, kernels, tensor_core, wgmma


def own_kernel_competes(problem: Convolution, options: Options) -> bool:
    """Whether one of our kernels takes all of it, and is expected at least to tie."""
    step = as_circular_forward(problem)
    seen = step.problem if step else problem
    assert isinstance(seen, Convolution)
    competing = wgmma.competes, tensor_core.competes, direct.expected_to_win
    return any(competes(seen, options) for competes in competing)


def prefers_prologues(problem: Convolution, options: Options) -> bool:
    """Whether it is a wide f32 layer. That converts all it reads, so a prologue adds little."""
    return problem.uses_tf32 and wgmma.outdoes_mma(problem, options)


def _xla_fuses(problem: Convolution) -> bool:
    found = None if problem.prologue or problem.padding_mode else cudnn_epilogue(problem)
    return found is not None and not found["residual"] and found.get("activation") in (None, "relu")


def may_gain(problem: Convolution, options: Options, is_ordinary: bool) -> bool:
    """Of a forward pass. `is_ordinary` says that, by itself, the layer would stay with XLA."""
    if not (problem.is_fused or problem.padding_mode):
        return False
    # XLA fuses nothing with a call of ours, so any epilogue is as well with us.
    has_only_epilogue = problem.epilogue and not (problem.prologue or problem.moments)
    if has_only_epilogue and not is_ordinary and kernels.is_large_layer(problem, options):
        return True
    if _xla_fuses(problem):
        bare = replace(problem, epilogue=None)
        return tensor_core.expected_to_win(bare, options) or wgmma.expected_to_win(problem, options)
    return own_kernel_competes(problem, options)


def why_no_gain(problem: Convolution, options: Options) -> str:
    """Of a layer that `may_gain` has refused."""
    if options.route != "auto":
        return f"route={options.route!r} fuses nothing into it"
    if problem.is_symbolic:
        return "its shapes are symbolic"
    if not kernels.is_large_layer(problem, options):
        return "the layer is so small that no kernel of ours would win"
    if _xla_fuses(problem):
        return "XLA fuses this into cuDNN's call itself"
    if not (problem.suits_tensor_cores or problem.is_depthwise):
        return "our kernels would need tensor cores, which this precision rules out"
    return "cuDNN with XLA's passes is faster than our kernels on a layer of this shape"
