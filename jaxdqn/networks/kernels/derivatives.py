"""A kernel is a plain function, a faster spelling of it, and that spelling's gradient.

`jax.custom_vjp` would rule out forward mode. Here a kernel's tangent is a linear operation of its own. It is
evaluated through the plain function, and `jax.grad` transposes it into the fast gradient, which is all that XLA sees.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Arrays = list[Any]
Linear = Callable[[Arrays, Arrays], Arrays]
"""Of some fixed arrays, and of some that it is linear in."""

plainly = jax.make_user_context(False)
"""Within `with plainly(True):`, kernels are their plain functions, which other runtimes know."""

# Its operands are `count` fixed arrays and then the tangents. `likes` are the types of its results.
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
    """`plain`, of trees of arrays, computed by `forward` and differentiated by `backward`.

    `forward` gives the result and what to save. `backward` takes that and the result's gradient, and gives that of each
    float argument.
    """

    @jax.custom_jvp
    def fast(*arguments: Any) -> Any:
        return forward(*arguments)[0]

    @fast.defjvp
    def with_tangent(arguments: Any, tangents: Any) -> tuple[Any, Any]:
        result, saved = forward(*arguments)
        fixed = jax.tree.leaves((arguments, saved))
        of_fixed: Any = jax.tree.structure((arguments, saved))
        of_result: Any = jax.tree.structure(result)
        kinds = jax.tree.map(lambda x: x if x.dtype == jax.dtypes.float0 else ..., tangents)  # flags have none

        def along(fixed: Arrays, tangents: Arrays) -> Arrays:
            given = iter(tangents)
            whole = jax.tree.map(lambda x: next(given) if x is ... else x, kinds)
            return jax.tree.leaves(jax.jvp(plain, of_fixed.unflatten(fixed)[0], whole)[1])

        def back(fixed: Arrays, gradients: Arrays) -> Arrays:
            return jax.tree.leaves(backward(of_fixed.unflatten(fixed)[1], of_result.unflatten(gradients)))

        likes = tuple(map(jax.typeof, jax.tree.leaves(result)))
        operands = *fixed, *(x for x in jax.tree.leaves(tangents) if x.dtype != jax.dtypes.float0)
        return result, of_result.unflatten(
            _tangent.bind(*operands, along=along, back=back, count=len(fixed), likes=likes)
        )

    return lambda *arguments: (plain if plainly.value else fast)(*arguments)
