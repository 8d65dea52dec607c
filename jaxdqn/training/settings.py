"""The settings of a `Trainer`."""

from jaxdqn.agents import DQN, Agent
from jaxdqn.envs import Env
from jaxdqn.settings import AUTOMATIC, Automatic, OrAuto, Part, Steps
from jaxdqn.settings.width import Tuned
from jaxdqn.training.evaluation import Evaluation


class TrainerSettings(Part):
    steps: OrAuto[Steps] = AUTOMATIC
    """Environment steps in each run, summed over its environments and rounded up to a whole iteration.
    By default `tuned.steps`, or more in a wide run."""
    horizon: Steps | Automatic = "auto"
    """The environment steps that percentages refer to. By default `steps`, as it was first given."""
    follow_width: bool = True
    """Let automatic and relative settings [follow `env.num_envs`](agents.md#width). Otherwise they stay as tuned."""
    tuned: Tuned = Tuned()
    env: Env = Env()
    """The environment."""
    agent: Agent = DQN()
    """The learner."""
    eval: Evaluation = Evaluation()
    """Greedy evaluation."""
