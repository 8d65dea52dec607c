"""Small environments whose answers are known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    place: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 6
    bonus: float = 0.0


class Tabular(environment.Environment):
    """moves[s, a, s'] and rewards[s, a, s']. The last s' is the end. Episodes start anywhere."""

    def __init__(self, moves, rewards, legal=None):
        self.moves, self.rewards, self.legal = np.asarray(moves, float), np.asarray(rewards, float), legal
        self.states, self.actions = self.moves.shape[:2]

    @property
    def default_params(self):
        return Params()

    def look(self, place):
        x = place == jnp.arange(self.states)
        if self.legal is None:
            return x
        return {
            "x": x,
            "action_mask": jnp.asarray(self.legal, bool)[place % self.states] & (place < self.states),
        }

    def all_observations(self):
        return jax.vmap(self.look)(jnp.arange(self.states))

    def reset_env(self, key, params):
        place = jax.random.randint(key, (), 0, self.states)
        return self.look(place), State(0, place)

    def step_env(self, key, state, action, params):
        place = jnp.sum(jnp.asarray(self.moves.cumsum(-1))[state.place, action, :-1] <= jax.random.uniform(key))
        reward = jnp.asarray(self.rewards)[state.place, action, place] + params.bonus
        illegal = False if self.legal is None else ~jnp.asarray(self.legal, bool)[state.place, action]
        info = {"metrics": {"illegal": jnp.asarray(illegal)}}
        return self.look(place), State(state.time + 1, place), reward, place == self.states, info

    def action_space(self, params=None):
        return spaces.Discrete(self.actions)

    def optimal_q(self, gamma):
        q = np.zeros((self.states, self.actions))
        for _ in range(500):
            best = np.where(True if self.legal is None else self.legal, q, -np.inf).max(1)
            q = (self.moves * (self.rewards + gamma * np.append(best, 0))).sum(-1)
        return q


def maze(masked=False):
    """Three states, with chance in one move. When masked, the best action of state 1 is illegal."""
    moves, rewards = np.zeros((2, 3, 2, 4))
    for state, action, following, chance, reward in [
        (0, 0, 1, 1, 0),
        (0, 1, 3, 1, 0.3),
        (1, 0, 0, 1, -0.2),
        (1, 1, 2, 0.8, 0.5),
        (1, 1, 0, 0.2, 0),
        (2, 0, 3, 1, 1),
        (2, 1, 2, 1, 0.1),
    ]:
        moves[state, action, following], rewards[state, action, following] = chance, reward
    return Tabular(moves, rewards, np.array([[1, 1], [1, 0], [1, 1]], bool) if masked else None)


def endless():
    """Reward 1 for ever: only the time limit ends it."""
    return Tabular([[[1, 0]]], [[[1, 0]]])


class Counter(environment.Environment):
    """Shows [time, episode tag, last action]. Action 1 terminates, and the reward is the time."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        tag = jax.random.randint(key, (), 1, 10_000)
        return jnp.array([0, tag, 0], jnp.float32), State(0, tag)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return (
            jnp.array([time, state.place, action], jnp.float32),
            State(time, state.place),
            time,
            action == 1,
            {},
        )

    def action_space(self, params=None):
        return spaces.Discrete(4)


class HostCounter(gymnasium.Env):
    """Shows [time, episode tag], and is truncated after five steps. It raises once `fail_after` are taken."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2, start=5)
    fail_after = float("inf")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.tag = 0, self.np_random.integers(1, 1_000_000)
        return np.array([0.0, self.tag]), {}

    def step(self, action):
        assert action in (5, 6)
        HostCounter.fail_after -= 1
        if HostCounter.fail_after < 0:
            raise RuntimeError("the simulator fell over")
        self.time += 1
        return np.array([self.time, self.tag], float), 1.0, False, self.time == 5, {}


gymnasium.register("HostCounter-v0", entry_point="tests.toys:HostCounter")


class Cue(environment.Environment):
    """Shows a cue, a blank, and then a question. Naming cue 0 pays 1, and naming cue 1 pays 2."""

    default_params = Params()

    @staticmethod
    def look(time, cue):
        return jnp.array([(time == 0) & (cue == 0), (time == 0) & (cue == 1), time == 2])

    @classmethod
    def episodes(cls):
        """[time, cue, 3]."""
        return jnp.array([[cls.look(time, cue) for cue in (0, 1)] for time in range(3)])

    def reset_env(self, key, params):
        cue = jax.random.randint(key, (), 0, 2)
        return self.look(0, cue), State(0, cue)

    def step_env(self, key, state, action, params):
        is_over = state.time == 2
        reward = is_over * (action == state.place) * (1.0 + state.place)
        return self.look(state.time + 1, state.place), State(state.time + 1, state.place), reward, is_over, {}

    def action_space(self, params=None):
        return spaces.Discrete(2)


class Late(Cue):
    """Pays nothing for 24 steps. Then it pays more and more, of either sign, all multiplied by `bonus`."""

    default_params = Params(max_steps_in_episode=1000, bonus=1.0)

    def step_env(self, key, state, action, params):
        reward = params.bonus * jnp.maximum(state.time - 23, 0) * (action - 0.25)
        return self.look(state.time % 3, state.place), State(state.time + 1, state.place), reward, jnp.array(False), {}
