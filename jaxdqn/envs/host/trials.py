"""Builds Gymnasium environments for inspection and fingerprinting, not for training."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from jaxdqn.envs.host.stepping.generators import seeded
from jaxdqn.envs.host.stepping.group import first_observation, layers_of, packages_of, shared_generators
from jaxdqn.identity.host_code import ROLLOUT_STEPS, Trial
from jaxdqn.spec import ACTION_MASK

Make = Callable[[], gymnasium.Env]


def is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


@contextlib.contextmanager
def built(make: Make, generators: tuple[Any, ...] = ()) -> Iterator[gymnasium.Env]:
    """Builds an environment with a fixed seed, and closes it afterwards. The user's `generators` are seeded too."""
    with seeded(0, generators), contextlib.closing(make()) as env:
        yield env


def _random_action(env: gymnasium.Env, obs: Any) -> Any:
    """Samples a legal action. Returns None if there is a mask and the action space is not `Discrete`."""
    if not (isinstance(obs, Mapping) and ACTION_MASK in obs):
        return env.action_space.sample()
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        return env.action_space.sample(np.asarray(obs[ACTION_MASK], bool).ravel().astype(np.int8))
    return None


def _rollout(env: gymnasium.Env, obs: Any) -> dict[str, Any]:
    steps = {"0": copy.deepcopy(obs)}
    with contextlib.suppress(Exception):  # training reports an environment's errors, with their traceback
        while len(steps) <= ROLLOUT_STEPS and (action := _random_action(env, obs)) is not None:
            obs, reward, terminated, truncated, _ = env.step(action)
            steps[str(len(steps))] = copy.deepcopy((obs, reward, bool(terminated), bool(truncated)))
            obs = env.reset()[0] if terminated or truncated else obs
    return steps


def trials(
    make: Make, origin: Any, options: Mapping[str, Any]
) -> Callable[[], contextlib.AbstractContextManager[Trial]]:
    """Returns a `HostCode.trial` for `make`. `origin` is what `make` came from: a registration, a function or None."""
    with built(make) as env:
        generators = shared_generators(make, env)

    @contextlib.contextmanager
    def trial() -> Iterator[Trial]:
        with built(make, generators) as env:
            obs, layers = first_observation(env, 0), layers_of(env)
            own, library = {"env.id": origin, "env.options": dict(options)}, dict[str, Any]()
            for depth, layer in enumerate(reversed(layers)):
                name = type(layer).__name__ + (f" (wrapper {depth})" if depth else "")
                (library if is_gymnasiums(layer) else own).update({f"class {name}": type(layer), name: vars(layer)})
                own |= {f"{name}.{key}": x for key, x in vars(layer).items() if inspect.isroutine(x)}
            own["wrappers"] = [type(layer).__name__ for layer in layers]
            game_module = [type(layers[-1]).__module__] if is_gymnasiums(layers[-1]) else []
            play = functools.partial(_rollout, env, obs)
            yield Trial(own, play, packages_of(env), library, game_module, skip=[*layers, *generators])

    return trial
