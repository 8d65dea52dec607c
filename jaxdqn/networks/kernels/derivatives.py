"""Custom gradients that also allow forward mode. A kernel is a plain function, a faster version, and its gradient.

`jax.custom_vjp` would rule out forward mode, so a kernel's tangent is a linear primitive instead. Forward mode
evaluates it through the plain function. `jax.grad` transposes it into the fast gradient, which is all that XLA sees.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Arrays = list[Any]
Linear = Callable[[Arrays, Arrays], Arrays]
"""A function of two lists of arrays, which is linear in the second list."""

plainly = jax.make_user_context(False)
"""Within `with plainly(True):`, kernels use their plain functions, which other runtimes such as ONNX support."""

# Operands are `count` fixed arrays, then the tangents. `along` is the JVP, `back` the VJP, `likes` the result types.
_tangent = Primitive("kernel_tangent")
_tangent.multiple_results = True


def _evaluated(*operands: Any, along: Linear, count: int, **_: Any) -> Arrays:
    return along(list(operands[:count]), list(operands[count:]))


def _transposed(cotangents: Arrays, *operands: Any, back: Linear, count: int, **_: Any) -> Arrays:
    gradients = back(list(operands[:count]), list(map(ad.instantiate_zeros, cotangents)))
    wanted = map(ad.is_undefined_primal, operands[count:])
    return [None] * count + [x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=True)]


def _differentiated(operands: Arrays, tangents: Arrays, **params: Any) -> Any:
    return jax.jvp(functools.partial(_evaluated, **params), list(operands), list(map(ad.instantiate_zeros, tangents)))


def _batched(operands: Arrays, axes: list[Any], *, along: Linear, back: Linear, count: int, likes: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    tangents = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands[count:], axes[count:], strict=True)]
    along, back = (jax.vmap(function, (list(axes[:count]), 0)) for function in (along, back))
    likes = tuple(unmapped_aval(size, 0, like) for like in likes)
    results = _tangent.bind(*operands[:count], *tangents, along=along, back=back, count=count, likes=likes)
    return results, [0] * len(results)


_tangent.def_impl(_evaluated)
_tangent.def_abstract_eval(lambda *_, likes, **__: likes)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluated, multiple_results=True))
ad.primitive_transposes[_tangent] = _transposed
ad.primitive_jvps[_tangent] = _differentiated
batching.primitive_batchers[_tangent] = _batched


def kernel(
    plain: Callable[..., Any], forward: Callable[..., tuple[Any, Any]], backward: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """A function equal to `plain`, over pytrees, that is computed by `forward` and differentiated by `backward`.

    `forward` returns the result and residuals. `backward` takes the residuals and the result's gradient, and returns
    the gradient of each float argument.
    """

    @jax.custom_jvp
    def fast(*arguments: Any) -> Any:
        return forward(*arguments)[0]

    @fast.defjvp
    def with_tangent(arguments: Any, tangents: Any) -> tuple[Any, Any]:
        result, saved = forward(*arguments)
        fixed = jax.tree.leaves((arguments, saved))
        fixed_tree: Any = jax.tree.structure((arguments, saved))
        result_tree: Any = jax.tree.structure(result)
        kinds = jax.tree.map(lambda x: x if x.dtype == jax.dtypes.float0 else ..., tangents)  # non-floats have none

        def along(fixed: Arrays, tangents: Arrays) -> Arrays:
            given = iter(tangents)
            whole = jax.tree.map(lambda x: next(given) if x is ... else x, kinds)
            return jax.tree.leaves(jax.jvp(plain, fixed_tree.unflatten(fixed)[0], whole)[1])

        def back(fixed: Arrays, gradients: Arrays) -> Arrays:
            return jax.tree.leaves(backward(fixed_tree.unflatten(fixed)[1], result_tree.unflatten(gradients)))

        likes = tuple(map(jax.typeof, jax.tree.leaves(result)))
        operands = *fixed, *(x for x in jax.tree.leaves(tangents) if x.dtype != jax.dtypes.float0)
        return result, result_tree.unflatten(
            _tangent.bind(*operands, along=along, back=back, count=len(fixed), likes=likes)
        )

    return lambda *arguments: (plain if plainly.value else fast)(*arguments)
