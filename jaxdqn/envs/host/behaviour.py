"""What decides a Gymnasium environment's behaviour, which no trace shows. It is read from environments really built."""

import contextlib
import copy
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxdqn.content import Reader, Survey, digest_of, steady, survey
from jaxdqn.envs import tallies
from jaxdqn.envs.source import Behaviour
from jaxdqn.spec import ACTION_MASK
from jaxdqn.stepping.generators import seeded
from jaxdqn.stepping.group import first_observation, layers_of, packages_of, shared_generators

Make = Callable[[], gymnasium.Env]

_TRIAL_STEPS = 8


def is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


@contextlib.contextmanager
def trial(make: Make, generators: tuple[Any, ...] = ()) -> Iterator[gymnasium.Env]:
    """An environment to look at, built the same way each time."""
    with tallies.in_use(), seeded(0, generators), contextlib.closing(make()) as env:
        yield env


def _first_steps(env: gymnasium.Env, obs: Any) -> list[Any]:
    """Observations and rewards. It stops where there is a mask, so as to play no illegal action."""
    seen, is_over = [copy.deepcopy(obs)], isinstance(obs, Mapping) and ACTION_MASK in obs
    while len(seen) <= _TRIAL_STEPS and not is_over:
        obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append([copy.deepcopy(obs), np.float32(reward)])
        is_over = bool(terminated or truncated)
    return seen


class _Look(NamedTuple):
    """Digests of one build."""

    as_built: str  # the user's code, and the attributes of the user's layers
    gymnasiums: str  # the same of Gymnasium's, whose games a script can change too
    changing: str  # the values that the code both reads and writes
    after_reset: str = ""  # it may load its data only then
    effects: str = ""  # where something hides its contents, it can be judged only by these


def _changing_values(code: list[Any], found: Survey, tree: dict[str, Any] | None = None) -> str:
    reader = Reader(found.packages, found.changed - found.read, skip=found.generators, tree=tree)
    return reader(survey(code, found.packages).changing_values)


def _look(make: Make, code: list[Any], found: Survey, tree: dict[str, Any]) -> _Look:
    changing = _changing_values(code, found, tree) if found.changed & found.read else ""
    with trial(make, found.generators) as env:
        layers = layers_of(env)
        users, gymnasiums = ([vars(x) for x in layers if is_gymnasiums(x) == is_its] for is_its in (False, True))
        reader = functools.partial(Reader, changing=found.changed, skip=[*layers, *found.generators], tree=tree)
        early, late, game = reader(found.packages), reader(found.packages), type(layers[-1])
        library = reader([game.__module__])([gymnasiums, game if is_gymnasiums(layers[-1]) else None])
        look = _Look(early([code, users]), library, changing)
        if not users:
            return look
        obs = first_observation(env, 0)
        look = look._replace(after_reset=late(users))
        return look if early.is_whole and late.is_whole else look._replace(effects=late(_first_steps(env, obs)))


def behaviour_of(make: Make, origin: Any, options: Mapping[str, Any]) -> Behaviour:
    """`origin` is the registration or the function. What differs between two builds is chance or a clock."""
    with trial(make) as env:
        classes, packages = tuple(map(type, layers_of(env))), packages_of(env)
        generators = shared_generators(make, env)
    code, tree = [origin, classes], dict[str, Any]()
    found = survey(code, packages)._replace(generators=generators)
    first, second = _look(make, code, found, tree), _look(make, code, found, tree)
    look = _Look(*(steady(a, b, tree) for a, b in zip(first, second, strict=True)))
    if look.changing:
        read = functools.partial(_changing_values, code, found)
        look = look._replace(changing=tallies.as_first_seen((classes, look.as_built), read, look.changing))
    given = digest_of(dict(options))
    # An option that cannot be looked into may have changed, so it never counts as the same.
    own = [look.as_built, look.changing, look.after_reset, given.value if given.is_whole else secrets.token_hex()]
    return Behaviour(digest_of([own, look.gymnasiums, look.effects]).value, digest_of(own).value)
