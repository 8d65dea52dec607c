"""DQN's settings, and how the automatic ones depend on the task and on the number of environments."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from jaxdqn.agents.sequences import Sequences
from jaxdqn.agents.settings import AgentSettings
from jaxdqn.bootstraps import Bootstrap, Max
from jaxdqn.errors import bad_value
from jaxdqn.replay import Replay, Uniform
from jaxdqn.replay.packing import words
from jaxdqn.replay.ring import MOST_CAPACITY, USUAL_CAPACITY
from jaxdqn.settings import AUTOMATIC, ByWidth, Count, OrAuto
from jaxdqn.settings.width import Widening, unless_written
from jaxdqn.spec import GRID_SIDE, SCREEN_SIDE, Spec
from jaxdqn.targets import USUAL_PERIOD, HardSync, Target

_MOST_REPLAY_BYTES = 2_000_000_000
"""An automatic replay capacity grows with the width only until the observations take this many bytes."""


_WIDE_UPDATES_WITH_CORE = 4
"""With a core, a wide run makes this many times the narrow run's updates, which are too few to train the core."""


_LEAST_SYNCS = 200
"""The fewest target network syncs in a wide run. Each sync propagates values only n steps further back."""


class _Defaults(NamedTuple):
    """The defaults for one kind of observation."""

    lr: float
    n_step: int
    enough_updates: int  # a run of 16 environments makes several updates per iteration if needed to reach this total
    most_updates: int  # the cap on updates per iteration
    wide_memory: int  # the steps of each environment that a wide run's replay holds
    wide_updates: float = 1  # a wide run's updates, as a multiple of the narrow run's
    advantage_scale: float = 1.0


def _defaults_for(spec: Spec) -> _Defaults:
    if spec.image_side >= SCREEN_SIDE:
        return _Defaults(lr=5e-4, n_step=5, enough_updates=1, most_updates=1, wide_memory=128)
    if spec.image_side < GRID_SIDE:
        vectors = _Defaults(lr=3e-3, n_step=3, enough_updates=90_000, most_updates=4, wide_memory=512)
        is_tabular = all(leaf.categories for leaf in spec.leaves)
        return vectors if is_tabular else vectors._replace(advantage_scale=0.5)
    if spec.has_one_hot_grid:
        return _Defaults(lr=1e-3, n_step=3, enough_updates=60_000, most_updates=2, wide_memory=512, advantage_scale=0.1)
    return _Defaults(lr=2e-3, n_step=5, enough_updates=60_000, most_updates=2, wide_memory=128, wide_updates=1.6)


class DQNSettings(AgentSettings):
    warmup_steps: ByWidth[Annotated[int, Field(ge=0)]] = AUTOMATIC
    rollout_steps: ByWidth[Count] = AUTOMATIC
    """The steps that each environment takes in an iteration."""
    updates_per_iteration: ByWidth[Count] = AUTOMATIC
    """The gradient updates after every `rollout_steps` steps of the environments."""
    batch_size: ByWidth[Count] = AUTOMATIC
    """Transitions in each gradient update. With a core it counts sequences."""
    n_step: OrAuto[Annotated[int, Field(ge=1, le=10_000)]] = AUTOMATIC
    """The rewards summed before bootstrapping."""
    greedy_returns: OrAuto[bool] = AUTOMATIC
    """[Stop an n-step return](agents.md#n-step-returns) before an exploratory action. On unless `n_step` is set."""
    replay: Replay = Uniform()
    """Where transitions are kept, and how they are drawn."""
    bootstrap: Bootstrap = Max()
    """How the TD target values the next observation."""
    target: Target = HardSync()
    """How the target network follows the online one."""
    sequences: Sequences = Sequences()
    """How replay is read with a core."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        sizes = {"rollout_steps": 4, "batch_size": 8} if self.has_core else {"rollout_steps": 1, "batch_size": 64}
        updates = self.updates_per_iteration
        if updates == AUTOMATIC:  # a user who sets one of `sizes` is choosing the ratio of updates to steps
            has_own_sizes = any(getattr(self, name) not in (AUTOMATIC, size) for name, size in sizes.items())
            updates = 1 if has_own_sizes else self._default_updates(spec, horizon)
        usual = _defaults_for(spec)
        lr = usual.lr * (1 if updates < 4 else 2 / updates)
        return (
            super().defaults(spec, horizon)
            | sizes
            | {"lr": lr, "n_step": usual.n_step, "updates_per_iteration": updates, "warmup_steps": 1000}
            | {"greedy_returns": self.n_step == AUTOMATIC, "advantage_scale": usual.advantage_scale}
        )

    def _default_updates(self, spec: Spec, horizon: int) -> int:
        """Updates per iteration: more if steps are costly (on the host), fewer if updates are (a CNN or a core)."""
        if self.has_core:
            return 1 if horizon >= 500_000 else 2
        usual = _defaults_for(spec)
        wanted = usual.enough_updates * (2 if spec.on_host else 1)
        return min(-(-wanted * min(spec.num_envs, 16) // horizon), usual.most_updates)

    def _with_defaults(self, spec: Spec, horizon: int) -> Self:
        changes = {"replay.capacity": unless_written(self.replay.capacity, USUAL_CAPACITY)}
        if isinstance(self.target, HardSync):
            changes["target.every_updates"] = unless_written(self.target.every_updates, USUAL_PERIOD)
        return super()._with_defaults(spec, horizon).update(changes)

    def widened(self, spec: Spec, widening: Widening) -> Self:
        narrow, usual = self._narrow(spec, widening, sizes=["batch_size"]), _defaults_for(spec)
        surplus = _WIDE_UPDATES_WITH_CORE if self.has_core else usual.wide_updates
        updates_ratio = min(widening.updates_ratio * surplus, widening.ratio)
        updates = unless_written(
            self.updates_per_iteration, max(1, round(narrow.updates_per_iteration * updates_ratio))
        )
        # Use the learning rate of a narrow run that makes as many updates per transition.
        same_ratio = self.replace(updates_per_iteration=max(1, round(updates / widening.ratio)))
        changes = {
            "updates_per_iteration": updates,
            "batch_size": unless_written(self.batch_size, narrow.batch_size * widening.batch_growth),
            "lr": same_ratio._narrow(spec, widening).lr,
            "replay.capacity": unless_written(self.replay.capacity, narrow._wide_capacity(spec, widening.horizon)),
        }
        if isinstance(self.target, HardSync) and isinstance(narrow.target, HardSync):
            in_all = updates * widening.horizon // (spec.num_envs * narrow.rollout_steps)
            if isinstance(self.target.every_updates, str):
                changes["target.every_updates"] = min(narrow.target.every_updates, max(10, in_all // _LEAST_SYNCS))
        return super().widened(spec, widening).update(changes)

    def _wide_capacity(self, spec: Spec, horizon: int) -> int:
        """A wide run's replay capacity. Episodes start in sync, so a short buffer would hold only one stage of them."""
        observation_bytes = 4 * sum(map(words, spec.frame_leaves))
        wanted = min(_defaults_for(spec).wide_memory * spec.num_envs, horizon, _MOST_REPLAY_BYTES // observation_bytes)
        return min(max(wanted, max(self._steps_needed().values()) * spec.num_envs, self.replay.capacity), MOST_CAPACITY)

    def _steps_needed(self) -> dict[str, int]:
        """Maps each setting to the number of consecutive steps that it needs replay to hold."""
        spans = {"n_step": self.n_step, "rollout_steps": self.rollout_steps}
        return spans | ({"sequences": self.sequences.burn_in + self.sequences.length} if self.has_core else {})

    def resolve(self, spec: Spec, horizon: int) -> Self:  # type: ignore[override]
        agent = super().resolve(spec, horizon)
        replay, spans = agent.replay, agent._steps_needed()
        if replay.length(spec) < (needed := max(spans.values())):
            reason = f"cannot hold {needed} steps of {spec.num_envs} environments (see {' and '.join(spans)})."
            raise bad_value("replay.capacity", replay.capacity, f"{reason} Use {needed * spec.num_envs} or more.")
        return agent

    def updates(self) -> int:
        return self.updates_per_iteration
