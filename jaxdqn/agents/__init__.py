"""Agents: `init`, `act`, `observe` and `learn`. An agent sees a spec, never an environment."""

from jaxdqn.agents.base import Agent
from jaxdqn.agents.dqn import DQN
from jaxdqn.agents.hooks import Addon
from jaxdqn.agents.pqn import PQN
from jaxdqn.agents.state import AgentState

__all__ = ["DQN", "PQN", "Addon", "Agent", "AgentState"]
