"""Environments: batched `reset` and `step`, from gymnax, Gymnasium or the user.

Importing gymnax starts the JAX backend, so nothing here imports it until an environment is built.
"""

from jaxdqn.envs.base import TimeStep, VectorEnv
from jaxdqn.envs.config import Env

__all__ = ["Env", "TimeStep", "VectorEnv"]
