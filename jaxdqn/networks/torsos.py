"""Torsos: from observations to features. Each is called inside a compact Flax Linen module."""

from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.errors import bad_value
from jaxdqn.networks import foreign, kernels, layers
from jaxdqn.networks.passes import Pass
from jaxdqn.objects.naming import lookup
from jaxdqn.settings import ACCURACY_ONLY, TRAINING_ONLY, Count, Part, Positive, Widths
from jaxdqn.spec import GRID_SIDE, SCREEN_SIDE, PyTree, Spec

Padding = Literal["valid", "same"] | Annotated[int, Field(ge=0, lt=2**31)]


class Network(Part):
    """The base of torsos. A Linen module, or an NNX class, is accepted in place of a Network."""

    layer_norm: bool = True
    """LayerNorm before each ReLU."""
    batch_renorm: bool = False
    """Batch renormalisation of each input, or of each channel of an image, as in PQN."""
    init_std: Annotated[Positive | None, TRAINING_ONLY] = None
    """Draw weights from a normal of this σ, truncated at 2σ. `none` is LeCun normal."""
    init_bias: Annotated[float, TRAINING_ONLY] = 0.0
    """The initial value of every bias."""
    init_output: Annotated[float, Field(ge=0), TRAINING_ONLY] = 1.0
    """A factor on the output layer's initial weights. The automatic network for one-hot grids has 0."""
    dtype: Annotated[Literal["float32", "bfloat16"], ACCURACY_ONLY] = "float32"
    """The type that hidden layers compute in. Parameters, outputs and the loss stay float32."""

    def __call__(self, obs: PyTree) -> jax.Array:
        """Features [B, F] of scaled float observations [B, ...].

        An override may also take `forward`, a `Pass` with the role and a key, or a flag such as `train`.
        """
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        init = nn.initializers
        kernel = init.lecun_normal() if self.init_std is None else init.truncated_normal(self.init_std)
        return {"kernel_init": kernel, "bias_init": init.constant(self.init_bias), "dtype": self.dtype}

    def dense(self, x: jax.Array, width: int) -> jax.Array:
        return layers.Dense(width, **self._options())(x)

    def output_layer(self, width: int) -> nn.Module:
        options = self._options()
        draw = options["kernel_init"]
        options |= {"dtype": "float32", "kernel_init": lambda *arguments: self.init_output * draw(*arguments)}
        return layers.Dense(width, **options)

    def activate(self, x: jax.Array) -> jax.Array:
        return layers.Watched()(kernels.relu(layers.LayerNorm()(x) if self.layer_norm else x))

    def _mlp(self, obs: PyTree, widths: tuple[int, ...]) -> jax.Array:
        x = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], axis=-1)
        for width in widths:
            x = self.activate(self.dense(x, width))
        return x

    @classmethod
    def adopt(cls, thing: Any) -> Part:
        return Custom(module=thing)


class MLP(Network, kind="mlp"):
    """Dense layers over the whole observation."""

    hidden: Widths = (64, 64)
    """The widths of the layers."""

    def __call__(self, obs: PyTree) -> jax.Array:
        return self._mlp(obs, self.hidden)


class Convolutional(Network):
    """Applies `convolve` to every [H, W, C] leaf, and then an MLP."""

    channels: Widths
    hidden: Widths

    def __call__(self, obs: PyTree) -> jax.Array:
        leaves = jax.tree.leaves(obs)
        if all(x.ndim != 4 for x in leaves):
            raise bad_value("agent.network", self.kind, "needs observations shaped [H, W, C]. Use 'mlp'.")
        return self._mlp([kernels.fence(self.convolve(x)) if x.ndim == 4 else x for x in leaves], self.hidden)

    def convolve(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def conv(self, x: jax.Array, channels: int, size: int, stride: int = 1, padding: Padding = "same") -> jax.Array:
        return layers.Conv(channels, size=size, stride=stride, padding=padding, **self._options())(x)

    def by_layer(self, **lists: tuple[int, ...]) -> list[tuple[int, ...]]:
        """One tuple for each layer: its channels, then its entry in each of `lists`."""
        for name, values in lists.items():
            if len(values) != len(self.channels):
                reason = f"needs one entry for each of the {len(self.channels)} in `channels`."
                raise bad_value(f"agent.network.{name}", list(values), reason)
        return list(zip(self.channels, *lists.values(), strict=True))


class CNN(Convolutional, kind="cnn"):
    """Convolutions over every [H, W, C] leaf, then an MLP. The defaults suit MinAtar."""

    channels: Widths = (16,)
    """The filters of each convolution."""
    kernels: Widths = (3,)
    """The side of each convolution's kernel."""
    strides: Widths = (1,)
    """The stride of each convolution."""
    padding: Padding = "valid"
    """`valid`, `same`, or the zeros to add on every side."""
    pools: tuple[Count, ...] = ()
    """The side of the max-pool after each convolution (1 for none). Empty for none at all."""
    hidden: Widths = (128,)
    """The widths of the dense layers."""

    def convolve(self, x: jax.Array) -> jax.Array:
        pools = self.pools or (1,) * len(self.channels)
        for channels, size, stride, pool in self.by_layer(kernels=self.kernels, strides=self.strides, pools=pools):
            extra = {"valid": 0, "same": size - 1}[self.padding] if isinstance(self.padding, str) else 2 * self.padding
            if (min(x.shape[1:3]) + extra - size) // stride + 1 < pool:
                reason = f"nothing is left of a {x.shape[1]}×{x.shape[2]} image. Use smaller kernels or strides."
                raise bad_value("agent.network.kernels", list(self.kernels), reason)
            x = self.activate(self.conv(x, channels, size, stride, self.padding))
            x = kernels.max_pool(x, pool) if pool > 1 else x
        return x


class Custom(Network, kind="custom"):
    module: Any
    """A Linen module, an NNX class taking `rngs`, a function that returns a Linen module, or the name of one."""

    def __call__(self, obs: PyTree, forward: Pass) -> jax.Array:  # type: ignore[override]
        module = foreign.as_linen(lookup(self.module), "agent.network")
        return _Adopt(module)(obs, forward) if module.scope is None else foreign.call(module, forward, obs)


class _Adopt(nn.Module):
    """Binds a module that was built outside any other."""

    module: nn.Module

    def __call__(self, obs: PyTree, forward: Pass) -> jax.Array:
        return foreign.call(self.module, forward, obs)


def default_network(spec: Spec) -> Network:
    """An MLP for vectors, one convolution for small grids, and the Nature CNN for screens."""
    # One-hot grid worlds tend to pay 1 at the end. Random initial Q-values are as large, and take long to fade.
    start: dict[str, Any] = {"init_output": 0.0} if spec.has_one_hot_grid else {}
    if spec.image_side >= SCREEN_SIDE:
        return CNN(channels=(32, 64, 64), kernels=(8, 4, 3), strides=(4, 2, 1), hidden=(512,), **start)
    return CNN(**start) if spec.image_side >= GRID_SIDE else MLP(**start)
