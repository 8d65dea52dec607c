"""Makes a `Game` a `Source`: resolves its parameters, and derives its spec from them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.device.batched import Batched, in_own_precision
from jaxdqn.envs.device.game import Game
from jaxdqn.envs.encoding import bounds_for, encoded
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.source import Source, with_frames
from jaxdqn.errors import bad_value, suggest
from jaxdqn.settings import Fixed
from jaxdqn.spec import ACTION_MASK, Leaf, PyTree, Spec
from jaxdqn.spec.observations import as_given, bounds_of
from jaxdqn.spec.trees import labels_of
from jaxdqn.xla.precision import narrow_type


def _like(key: str, value: Any, default: Any) -> Any:
    """Converts `value` to the type of `default`, or raises an error that names `key`."""
    if isinstance(value, jax.core.Tracer):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if np.ndim(default):
        if np.shape(value) != np.shape(default):
            raise bad_value(key, value, f"expected an array shaped {np.shape(default)}.")
        return tuple(value)
    default = default.item() if hasattr(default, "item") else default
    if not isinstance(default, int | float):
        return value
    if not isinstance(value, int | float) or isinstance(value, bool) != isinstance(default, bool) or value != value:
        raise bad_value(key, value, f"expected a value like its default, {default!r}.")
    if isinstance(default, int) and not (abs(value) < 2**31 and value == int(value)):
        raise bad_value(key, value, "expected a whole number below 2^31.")
    return type(default)(value)


class OnDevice(Source):
    def __init__(self, game: Game, batched: type[Batched] = Batched) -> None:
        self.game, self._batched = game, batched
        self._specs: dict[str, Spec] = {}

    def resolve_params(self, settings: EnvSettings) -> dict[str, Any]:
        """Returns the defaults of all numeric parameters, overridden by the user's values once they are checked."""
        game, given = self.game, settings.params
        if not dataclasses.is_dataclass(game.defaults):
            return super().resolve_params(settings)
        known = {field.name: field for field in dataclasses.fields(game.defaults)}
        defaults = {name: getattr(game.defaults, name) for name in known}
        defaults |= {k: float(v) for k, v in defaults.items() if type(v) is int and known[k].type in (float, "float")}
        derived = game.derived(game.defaults)
        values: dict[str, Any] = {k: v for k, v in defaults.items() if isinstance(v, int | float) and k not in derived}
        for name, value in given.items():
            if name not in known:
                raise bad_value(f"params.{name}", value, f"unknown parameter. {suggest(name, known)}")
            value = game.lifted_limit() if name == game.limit and value is None else value
            values[name] = _like(f"params.{name}", value.value if isinstance(value, Fixed) else value, defaults[name])
        if values.get(game.limit, 1) < 1:
            raise bad_value(f"params.{game.limit}", values[game.limit], "must be 1 or more.")
        for name, value in values.items():
            is_static = isinstance(value, tuple | str) or not known[name].metadata.get("pytree_node", True)
            values[name] = Fixed(value) if name == game.limit or is_static else value
        values |= {name: value for name, value in given.items() if isinstance(value, Fixed)}

        def spec(changes: Mapping[str, Any]) -> Spec:
            return self._spec({**values, **changes}, settings.encoding)

        # A parameter that changes the spec, such as the size of a grid, cannot be traced.
        changed = {k: Fixed(v) for k, v in values.items() if isinstance(v, int | float) and v != defaults[k]}
        usual, actual = spec({}), spec(changed)
        moving = {k: v for k, v in changed.items() if actual != usual and spec({k: v}) != usual}
        return values | (moving if spec(moving) == actual else changed)

    def _params(self, values: Mapping[str, Any]) -> Any:
        defaults = self.game.defaults
        plain = {name: value.value if isinstance(value, Fixed) else value for name, value in values.items()}
        plain = {k: jnp.asarray(v) if hasattr(getattr(defaults, k), "shape") else v for k, v in plain.items()}
        params = dataclasses.replace(defaults, **plain) if plain else defaults
        derived = {name: value for name, value in self.game.derived(params).items() if name not in plain}
        return dataclasses.replace(params, **derived) if derived else params

    def _leaf(self, x: jax.ShapeDtypeStruct, params: Any, path: Sequence[Any], encoding: str) -> Leaf:
        leaf = Leaf(x.shape or (1,), "bool" if self.game.is_binary else narrow_type(x.dtype))
        values = self.game.values(params, path)
        is_index = x.shape == () and np.dtype(leaf.dtype).kind in "iu"
        if values and values.is_index and is_index:
            leaf = leaf._replace(categories=int(values.high) + 1)
        return encoded(leaf, values) if encoding == "auto" and ACTION_MASK not in path[:1] else leaf

    def _spec(self, values: Mapping[str, Any], encoding: str) -> Spec:
        """Builds the spec by tracing `reset`, since some environments declare their shapes and dtypes wrongly."""
        game, fixed = self.game, {name: value for name, value in values.items() if isinstance(value, Fixed)}
        key = repr((fixed, encoding))
        if key not in self._specs:
            with jax.core.eval_context():
                params = self._params(fixed)
                obs = jax.eval_shape(lambda: in_own_precision(game, game.reset)(jax.random.key(0), params)[0])
                paths, structure = jax.tree.flatten_with_path(obs)
                leaves = tuple(self._leaf(x, params, labels_of(path), encoding) for path, x in paths)
                declared = [game.values(params, labels_of(path)) for path, _ in paths]
                ranges = tuple(map(bounds_for, leaves, (x.shape for _, x in paths), declared))
                actions, bounds = game.actions(params), bounds_of(game.space(params), leaves)
            known = {"time_limit": game.time_limit(params), "structure": structure, "bounds": bounds}
            given = tuple(as_given(x) for _, x in paths)
            self._specs[key] = Spec(leaves, actions.count, actions=actions, given=given, ranges=ranges, **known)
        return self._specs[key]

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        spec = dataclasses.replace(self._spec(settings.params, settings.encoding), num_envs=num_envs)
        return with_frames(self._batched(self.game, self._params(settings.params), spec, not filming), settings)

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        alone = [jax.tree.map(lambda x: x[0], state) for state in states]
        return in_own_precision(self.game, self.game.film)(alone)
