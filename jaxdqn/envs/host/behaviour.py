"""What decides a Gymnasium environment's behaviour, which no trace shows. It is read from environments really built."""

import contextlib
import copy
import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from jaxdqn.content import Reader, changing_names, digest_of
from jaxdqn.envs.base import learns_statistics
from jaxdqn.envs.source import Behaviour
from jaxdqn.stepping.generators import seeded
from jaxdqn.stepping.group import first_observation

Make = Callable[[], gymnasium.Env]

_TRIAL_STEPS = 8
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def layers_of(env: gymnasium.Env) -> list[gymnasium.Env]:
    """From the outermost wrapper in."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


@contextlib.contextmanager
def trial(make: Make) -> Iterator[gymnasium.Env]:
    """An environment to look at, built the same way each time."""
    with seeded(0), contextlib.closing(make()) as env:
        yield env


def _attributes(reader: Reader, layers: list[gymnasium.Env], chosen: Callable[[Any], bool]) -> dict[Any, str]:
    return {
        (depth, name): reader(value)
        for depth, layer in enumerate(layers)
        for name, value in vars(layer).items()
        if chosen(layer) and not name.startswith("_np_random")
    }


def _snapshot(make: Make, origin: Any) -> dict[str, dict[Any, str]]:
    """Digests of the code, and of each attribute: as built, and for the user's own layers after a reset too."""
    with trial(make) as env:
        layers = layers_of(env)
        classes = [type(layer) for layer in layers]
        packages = {cls.__module__.partition(".")[0] for own in classes for cls in own.__mro__[:-1]}
        packages -= {"gymnasium", "builtins", "typing", "abc"}
        changing = changing_names([origin, *classes], packages)

        reader = Reader(packages, changing, skip=layers)
        own: dict[Any, str] = {"code": reader([origin, classes])}
        own |= _attributes(reader, layers, lambda layer: not _is_gymnasiums(layer))
        libraries = _attributes(reader, layers, _is_gymnasiums)
        if not all(map(_is_gymnasiums, layers)):
            first_observation(env, 0)  # it may load its data only now
            later = _attributes(Reader(packages, changing, skip=layers), layers, lambda x: not _is_gymnasiums(x))
            own |= {("reset", *key): value for key, value in later.items()}
        return {"own": own, "libraries": libraries}


def behaviour_of(make: Make, origin: Any, options: Mapping[str, Any]) -> Behaviour:
    """`origin` is the registration or the function. What differs between two builds is chance or a clock."""
    first, second = _snapshot(make, origin), _snapshot(make, origin)
    steady = {
        part: [item for item in first[part].items() if item[0] == "code" or item in second[part].items()]
        for part in first
    }
    given = digest_of(dict(options))
    # An option that cannot be looked into may have changed, so it never counts as the same.
    own = [steady["own"], given.value if given.is_whole else secrets.token_hex()]
    return Behaviour(digest_of([own, steady["libraries"]]).value, digest_of(own).value)


def _outputs(env: gymnasium.Env) -> str:
    """A digest of the observations and rewards of a few steps from seed 0."""
    with seeded(0):
        seen = [copy.deepcopy(first_observation(env, 0))]
        for _ in range(_TRIAL_STEPS):
            obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            seen += copy.deepcopy([obs, reward])
            if terminated or truncated:
                seen.append(copy.deepcopy(env.reset()[0]))
    return digest_of(seen).value


def _remembers(make: Make, depth: int) -> bool:
    """Whether the same seed gives other outputs the second time, although a fresh environment repeats the first."""
    with trial(make) as env:
        layer = layers_of(env)[depth]
        first, second = _outputs(layer), _outputs(layer)
    if first == second:
        return False
    with trial(make) as env:
        return _outputs(layers_of(env)[depth]) == first


def check_wrappers(make: Make, env: gymnasium.Env) -> None:
    """Refuses a wrapper that learns statistics, since evaluation and saved policies would not have them."""
    *outer, _ = layers_of(env)
    for depth, layer in enumerate(outer):
        if isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward):
            learns = layer.update_running_mean
        else:
            has_own_chance = any(isinstance(value, _GENERATORS) for value in vars(layer).values())
            is_suspect = not (_is_gymnasiums(layer) or has_own_chance)
            learns = is_suspect and _remembers(make, depth) and not _remembers(make, depth + 1)
        if learns:
            raise learns_statistics(type(layer).__name__)
