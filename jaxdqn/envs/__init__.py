"""Environments: batched `reset` and `step`, from a JAX suite, Gymnasium or the user.

Importing gymnax starts the JAX backend, so nothing here imports it until an environment is built.
"""

from jaxdqn.envs.base import TimeStep, VectorEnv
from jaxdqn.envs.config import Env
from jaxdqn.spec import Leaf, Spec

__all__ = ["Env", "Leaf", "Spec", "TimeStep", "VectorEnv"]
