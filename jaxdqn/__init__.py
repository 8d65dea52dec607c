"""Fast, exactly reproducible DQN-family experiments in JAX.

Names load on first use, so that importing jaxdqn is quick and starts no JAX backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdqn.agents import DQN as DQN
    from jaxdqn.agents import PQN as PQN
    from jaxdqn.agents import Agent as Agent
    from jaxdqn.analysis.checkpoints import load_checkpoint as load_checkpoint
    from jaxdqn.analysis.export import export as export
    from jaxdqn.analysis.playback import play as play
    from jaxdqn.analysis.playback import score as score
    from jaxdqn.analysis.policies import load_policy as load_policy
    from jaxdqn.analysis.replay import load_replay as load_replay
    from jaxdqn.analysis.report import report as report
    from jaxdqn.analysis.results import Result as Result
    from jaxdqn.analysis.results import load_result as load_result
    from jaxdqn.driver.tensorboard import TensorBoard as TensorBoard
    from jaxdqn.envs import Env as Env
    from jaxdqn.errors import InputError as InputError
    from jaxdqn.errors import RunError as RunError
    from jaxdqn.experiment import run as run
    from jaxdqn.losses import Loss as Loss
    from jaxdqn.networks.torsos import CNN as CNN
    from jaxdqn.networks.torsos import MLP as MLP
    from jaxdqn.policy import Policy as Policy
    from jaxdqn.runtime.devices import compiler_options as compiler_options
    from jaxdqn.scanning import scan as scan
    from jaxdqn.trainer import Trainer as Trainer

_HOMES = {
    "Agent": "agents",
    "CNN": "networks.torsos",
    "DQN": "agents",
    "Env": "envs",
    "InputError": "errors",
    "Loss": "losses",
    "MLP": "networks.torsos",
    "PQN": "agents",
    "Policy": "policy",
    "Result": "analysis.results",
    "RunError": "errors",
    "TensorBoard": "driver.tensorboard",
    "Trainer": "trainer",
    "compiler_options": "runtime.devices",
    "export": "analysis.export",
    "load_checkpoint": "analysis.checkpoints",
    "load_replay": "analysis.replay",
    "load_policy": "analysis.policies",
    "load_result": "analysis.results",
    "play": "analysis.playback",
    "score": "analysis.playback",
    "report": "analysis.report",
    "run": "experiment",
    "scan": "scanning",
}
_MODULES = ("agents", "bootstraps", "envs", "explorers", "losses", "networks", "replay", "schedules", "targets")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxdqn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdqn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxdqn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
