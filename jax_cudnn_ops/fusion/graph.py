"""A jaxpr's data flow, in which patterns are found and replaced."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from jax_cudnn_ops.core.jax_internals import (
    has_effects,
    is_annotated,
    is_differentiated,
    scopes_of,
    stand_in_for,
)
from jax_cudnn_ops.core.jaxprs import of_equations, opened
from jax_cudnn_ops.core.options import current_options, route_in
from jax_cudnn_ops.fusion.cuda_only import Original, cuda_only_p
from jax_cudnn_ops.ops.primitive import varying_alike
from jax_cudnn_ops.pointwise.tracing import READABLE
from jax_cudnn_ops.sharding.meshes import with_auto_axes

Value = Any  # A Var or a Literal.

_SCALAR_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "gt": operator.gt,
    "neg": operator.neg,
    "sqrt": np.sqrt,
}
POINTWISE = {*_SCALAR_OPERATIONS, "div", "max", "min", "ge", "select_n", "square", "integer_pow"}
POINTWISE |= {"pow", "rsqrt", "copy"}
# These only repeat a value, or change its shape or type.
_SPREADING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "pvary", "copy"}
IN_PATTERNS = {*READABLE, *_SPREADING, "reduce_sum", "slice", "rev", "concatenate", "pad"}
_MOST_INLINED = 64


class Scope(NamedTuple):
    """What surrounds a jaxpr."""

    is_under_policy: bool = False  # Whether remat may keep its convolutions' results.
    is_lowered: bool = False  # Whether it is part of a program that `install()` is about to lower.


@dataclasses.dataclass(eq=False)
class Node:
    equation: Any
    # Its primitive's, or empty where patterns must not look.
    name: str
    parent: Any = None  # The equation of the jaxpr that holds it, or that it is.
    position: int = 0
    inserted: list["Node"] = dataclasses.field(default_factory=list)  # They run just before it.
    is_dead: bool = False
    route: str | None = None  # Where an `options` block gives it another than the function's.
    mark: Any = None  # What one pattern tells a later one about it.

    @property
    def inputs(self) -> Sequence[Value]:
        return self.equation.invars

    @property
    def output(self) -> Value:
        return self.equation.outvars[0]

    @property
    def params(self) -> dict[str, Any]:
        return stand_in_for(self.equation)[1]


def lacks_its_types(equation: Any) -> bool:
    """Whether it was traced in a scope that enabled float64. Our rules would run outside that."""
    if jax.config.jax_enable_x64:
        return False
    avals = (value.aval for value in (*equation.invars, *equation.outvars))
    return any(getattr(aval, "shape", ()) and aval.dtype == jnp.float64 for aval in avals)


def _is_inlined(equation: Any) -> bool:
    """Much of jax.numpy and jax.nn arrives as small calls to jit, which patterns must see into."""
    if equation.primitive.name != "jit" or equation.effects or is_annotated(equation):
        return False
    params, body = equation.params, opened(equation.params["jaxpr"])
    shardings = params["in_shardings"] + params["out_shardings"]
    made = {v for inner in body.eqns for v in inner.outvars}
    read = {id(v) for inner in body.eqns for v in inner.invars}
    given = zip(body.invars, equation.invars)
    return (
        len(body.eqns) <= _MOST_INLINED
        and not body.constvars
        # The graph would not know that the call needs an argument that its body ignores.
        and all(id(inner) in read or isinstance(outer, Literal) for inner, outer in given)
        and not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        and not any(params["in_layouts"] + params["out_layouts"] + params["compiler_options_kvs"])
        and len(made & {v for v in body.outvars if isinstance(v, Var)}) == len(body.outvars)
        and all(inner.primitive.name in IN_PATTERNS or _is_inlined(inner) for inner in body.eqns)
    )


def _flattened(equation: Any) -> Iterator[Any]:
    if not _is_inlined(equation):
        yield equation
        return
    body, scope = opened(equation.params["jaxpr"]), equation.source_info.name_stack
    names = dict(zip((*body.invars, *body.outvars), (*equation.invars, *equation.outvars)))
    # A result that the caller drops may still be used inside.
    names = {inner: outer for inner, outer in names.items() if type(outer) in (Var, Literal)}
    for inner in body.eqns:
        inputs = [v if isinstance(v, Literal) else names[v] for v in inner.invars]
        outputs = [names.setdefault(v, Var(v.aval)) for v in inner.outvars]
        source = equation.source_info.replace(name_stack=scope + inner.source_info.name_stack)
        yield from _flattened(inner.replace(invars=inputs, outvars=outputs, source_info=source))


@functools.lru_cache(1024)
def _jitted(function: Callable[..., Any], static: tuple[Hashable, ...], shardings: Any) -> Any:
    """Equal layers share one trace, and so one derivative."""

    def run(*arrays: jax.Array) -> Any:
        bound = functools.partial(function, *static)
        # In `shard_map` a gradient is summed over devices here, before anything has broadcast it.
        arrays = tuple(varying_alike(*arrays))
        return with_auto_axes(bound, shardings, *arrays) if shardings else bound(*arrays)

    run.__name__ = f"jco_{function.__name__.strip('_')}"
    return jax.jit(run)


def _traced(function: Callable[..., Any], inputs: Sequence[Value], like: Node) -> Any:
    """The one equation that calls a jitted function."""
    with like.equation.ctx.manager:
        (equation,) = jax.make_jaxpr(function)(*(v.aval for v in inputs)).jaxpr.eqns
    return equation.replace(invars=list(inputs), source_info=like.equation.source_info)


def _unscoped(equations: Iterable[Any]) -> list[Any]:
    """The equation that will hold them has their names."""
    empty = source_info_util.new_name_stack()
    return [e.replace(source_info=e.source_info.replace(name_stack=empty)) for e in equations]


def _done(jaxpr: Any) -> set[int]:
    """The equations of derivatives, and of what follows from them up to a product: an optimiser."""
    done, values = set[int](), set[int]()
    for equation in opened(jaxpr).eqns:
        is_product = equation.primitive.name in ("conv_general_dilated", "dot_general")
        follows = not is_product and not values.isdisjoint(map(id, equation.invars))
        if follows or is_differentiated(equation):
            done.add(id(equation))
            values.update(map(id, equation.outvars))
    return done


def _prominence(node: Node) -> tuple[bool, int, int]:
    depth = len(scopes_of(node.equation.source_info.name_stack))
    return node.name == "conv_general_dilated", depth, -node.position


class Graph:
    """Calls to jit that no replacement touches come out as they went in."""

    def __init__(self, jaxpr: Any, scope: Scope) -> None:
        self._jaxpr = jaxpr
        self.scope = scope
        self.nodes: list[Node] = []
        self._producers: dict[Var, Node] = {}
        self._users: dict[Var, list[Node]] = collections.defaultdict(list)
        self._constants: dict[Var, float] = {}
        self._changed: set[int] = set()  # Parents, by identity.
        own_route, done = current_options().route, _done(jaxpr) if scope.is_lowered else set()
        self.last_origin: Any = None  # The traceback of the last equation that was added.
        for parent in opened(jaxpr).eqns:
            for equation in _flattened(parent):
                node = Node(equation, stand_in_for(equation)[0], parent, len(self.nodes))
                route = route_in(scopes_of(equation.source_info.name_stack))
                if id(parent) in done or is_annotated(equation) or lacks_its_types(equation):
                    node.name = ""
                elif route not in (None, own_route):
                    node.name, node.route = "", route
                self.nodes.append(node)
                self._link(node)
                self._fold(node)
        caller = Node(None, "")
        for result in opened(jaxpr).outvars:
            if isinstance(result, Var):
                self._users[result].append(caller)
        # Dead nodes would pass for users of their operands. Inlining can leave more of them.
        for node in reversed(self.nodes):
            is_used = any(self._users[value] for value in node.equation.outvars)
            if not (is_used or has_effects(node.equation)):
                node.is_dead = True
                self._unlink(node)

    def _link(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.equation.outvars, node))
        for value in node.inputs:
            if isinstance(value, Var):
                self._users[value].append(node)

    def _unlink(self, node: Node) -> None:
        for value in node.inputs:
            if isinstance(value, Var):
                self._users[value].remove(node)

    def named(self, *names: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.name in names and not node.is_dead)

    def producer(self, value: Value, *names: str) -> Node | None:
        """The node that makes a value, if it is one of these."""
        node = self._producers.get(value) if isinstance(value, Var) else None
        return node if node and node.name in names else None

    def is_argument(self, value: Value) -> bool:
        return isinstance(value, Var) and value not in self._producers

    def users(self, value: Value, ignored: Collection[Node] = ()) -> list[Node]:
        users = self._users[value] if isinstance(value, Var) else ()
        return [node for node in dict.fromkeys(users) if node not in ignored]

    def constant(self, value: Value) -> float | None:
        """The number that every element holds, if the program says so."""
        aval = value.aval
        if not isinstance(value, Literal):
            return self._constants.get(value)
        is_real = aval.shape == () and not jnp.issubdtype(aval.dtype, jnp.complexfloating)
        return float(value.val) if is_real else None

    def _fold(self, node: Node) -> None:
        if node.name not in _SPREADING and (
            node.name not in _SCALAR_OPERATIONS or node.output.aval.ndim
        ):
            return
        numbers, dtype = [self.constant(each) for each in node.inputs], node.output.aval.dtype
        if None not in numbers and not jnp.issubdtype(dtype, jnp.complexfloating):
            with np.errstate(all="ignore"):
                number = _SCALAR_OPERATIONS.get(node.name, float)(*numbers)
                self._constants[node.output] = float(np.array(number).astype(dtype))

    def freed_by(self, nodes: Iterable[Node], kept: Iterable[Value]) -> set[Node]:
        """These nodes, and those that nothing would need if they read only `kept`."""
        freed, kept = set(nodes), {value for value in kept if isinstance(value, Var)}
        pending = list(freed)
        while pending:
            for value in pending.pop().inputs:
                node = self._producers.get(value) if isinstance(value, Var) else None
                if node is None or node in freed or has_effects(node.equation):
                    continue
                outputs = node.equation.outvars
                if kept.isdisjoint(outputs) and not any(self.users(v, freed) for v in outputs):
                    freed.add(node)
                    pending.append(node)
        return freed

    def _touch(self, node: Node, inputs: Sequence[Value]) -> None:
        self._changed.add(id(node.parent))
        for value in inputs:
            producer = self._producers.get(value) if isinstance(value, Var) else None
            if producer and producer.parent and value not in producer.parent.outvars:
                self._changed.add(id(producer.parent))

    def insert(
        self,
        before: Node,
        function: Callable[..., Any],
        static: Sequence[Hashable],
        *inputs: Value,
        sharding: Any = None,
    ) -> list[Var]:
        """Adds `function(*static, *inputs)`, and gives its results."""
        equation = _traced(_jitted(function, tuple(static), sharding), inputs, before)
        node = Node(equation.replace(outvars=[Var(v.aval) for v in equation.outvars]), "")
        before.inserted.append(node)
        self.last_origin = equation.source_info.traceback
        self._touch(before, inputs)
        self._link(node)
        return node.equation.outvars

    def replace(
        self,
        node: Node,
        function: Callable[..., Any],
        static: Sequence[Hashable],
        *inputs: Value,
        is_cuda_only: bool = False,
        extras: int = 0,
        passed: Value = None,
    ) -> bool:
        """Makes `function(*static, *inputs)` give a node's result, if it has the same type.

        One that `is_cuda_only` must be linear in each input. With `extras` it has so many more
        results, which are small, and which the node then has too. A last one is like `passed`.
        """
        wanted = node.output.aval
        others = [wanted.sharding.update(spec=jax.P())] * extras
        if passed is not None:
            others.append(passed.aval.sharding)
        shardings = (wanted.sharding, *others) if others else wanted.sharding
        equation = _traced(_jitted(function, tuple(static), shardings), inputs, node)
        if equation.outvars[0].aval != wanted:
            return False
        if passed is not None and equation.outvars[-1].aval != passed.aval:
            return False
        equation = equation.replace(
            outvars=[node.output, *(Var(v.aval) for v in equation.outvars[1:])]
        )
        if is_cuda_only:
            jaxpr, original = (
                of_equations(inputs, _unscoped(equations), self._jaxpr)
                for equations in ([equation], self._between(inputs, node))
            )
            params = {"jaxpr": jaxpr, "original": Original(original)}
            equation = equation.replace(primitive=cuda_only_p, params=params)
        self.rewire(node, equation)
        node.name = ""
        return True

    def recompute(
        self, node: Node, function: Callable[..., Any], static: Sequence[Hashable], *inputs: Value
    ) -> None:
        """Makes `function(*static, *inputs)` give the results of a node that was inserted."""
        equation = _traced(_jitted(function, tuple(static), None), inputs, node)
        assert [v.aval for v in equation.outvars] == [v.aval for v in node.equation.outvars]
        self._unlink(node)
        node.equation = equation.replace(outvars=node.equation.outvars)
        self._link(node)

    def _between(self, inputs: Sequence[Value], last: Node) -> list[Any]:
        """The equations that make a node's result from these values."""
        found = [last]
        for node in found:
            made = (v for v in node.inputs if isinstance(v, Var) and v not in inputs)
            found += {self._producers[v] for v in made} - {*found}
        return [node.equation for node in sorted(found, key=lambda node: node.position)]

    def rewire(self, node: Node, equation: Any) -> None:
        """As `rewrite`, for an equation with other operands. What only the old one needed dies."""
        match = self.freed_by([node], equation.invars)
        # Its last node is often an activation, which lies outside the layer's scope.
        equation = equation.replace(source_info=max(match, key=_prominence).equation.source_info)
        for freed in match:
            self._changed.add(id(freed.parent))
            freed.is_dead = freed is not node
            self._unlink(freed)
        self.rewrite(node, equation)
        self._link(node)
        self.last_origin = equation.source_info.traceback

    def redirect(self, node: Node, old: Value, new: Value) -> None:
        """Has a node read one value in place of another."""
        inputs = [new if value is old else value for value in node.inputs]
        self._unlink(node)
        self.rewrite(node, node.equation.replace(invars=inputs))
        self._link(node)

    def rewrite(self, node: Node, equation: Any) -> None:
        """Puts an equation with the same results in a node's place."""
        node.equation = equation
        self._touch(node, equation.invars)

    @property
    def is_changed(self) -> bool:
        return bool(self._changed)

    def equations(self) -> Iterator[Any]:
        # A call with a dead node may take a value that is no longer made.
        emitted, opened_up = None, self._changed | {id(n.parent) for n in self.nodes if n.is_dead}
        for node in self.nodes:
            if id(node.parent) in opened_up:
                yield from (each.equation for each in (*node.inserted, node) if not each.is_dead)
            elif node.parent is not emitted:
                yield (emitted := node.parent)
