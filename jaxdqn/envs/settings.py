"""The `env` settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxdqn.settings import AUTOMATIC, EXACT, STATIC, TRACED, OrAuto, Part


class EnvSettings(Part):
    id: Any = None
    """A gymnax id, `Runner`, `SUITE:ID`, `gymnasium:ID` or `module:factory`. In Python, also an object or a factory."""
    num_envs: Annotated[int, Field(ge=1, le=2**24)] = 16
    """Parallel environments in each run."""
    params: Annotated[dict[str, Any], TRACED] = {}
    """Overrides of the environment's parameters, such as `gravity`. The time limit is static; `none` lifts it."""
    options: Annotated[dict[str, Any], EXACT] = {}
    """Arguments of the environment's constructor, such as `use_minimal_action_set`."""
    frame_stack: Annotated[int, Field(ge=1, le=256)] = 1
    """How many recent observations are joined along their last axis."""
    frame_skip: OrAuto[Annotated[int, Field(ge=1, le=10_000)]] = AUTOMATIC
    """Act every this many frames. `steps` counts actions. `auto` is 1, or the Atari id's default."""
    skip_mode: Literal["repeat", "noop"] = "repeat"
    """What happens on skipped frames: the same action, or action 0."""
    sticky_actions: OrAuto[Annotated[float, Field(ge=0, lt=1), STATIC]] = AUTOMATIC
    """The chance, each frame, that the previous action is repeated instead. `auto` is 0, or the Atari id's default."""
    encoding: Literal["auto", "raw"] = "auto"
    """`auto` moves channels last and makes small integers one-hot. `raw` takes arrays as they come."""
    workers: Annotated[int, Field(ge=0, le=1024)] = 0
    """How many processes step each run's Gymnasium environments. The number does not affect results."""
