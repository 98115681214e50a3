"""ReLU, sigmoid and tanh."""

import dataclasses

import jax

from jax_cudnn_ops.core.cudnn import fixed_function_route
from jax_cudnn_ops.core.operation import Operation
from jax_cudnn_ops.ops.activation.reference import activate, activation_derivative
from jax_cudnn_ops.ops.same_shape import IN_FLOAT32, SameShape, cudnn_call, reference_from


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activation(SameShape):
    @property
    def is_symmetric(self) -> bool:
        return True


def _formula(problem: Activation, *operands: jax.Array) -> jax.Array:
    if problem.kind == "forward":
        return activate(problem.function, *operands)
    return activation_derivative(problem.function, *operands)


OPERATION = Operation(
    Activation,
    reference_from(_formula),
    routes=(fixed_function_route(lambda problem, *_: cudnn_call("activation", problem)),),
    stages=((IN_FLOAT32,),),
    left_to_xla=lambda problem, options: "XLA fuses an activation with its neighbours",
    examples=[
        Activation(kind=kind, function=function, dtype="float16", batch=2, sample=(300,))
        for function in ("relu", "tanh")
        for kind in ("forward", "gradient")
    ],
)
