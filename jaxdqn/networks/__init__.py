"""Q-networks: input scaling, a torso, perhaps a core, and a head."""

from jaxdqn.networks.cores import GRU, LSTM, Core
from jaxdqn.networks.heads import Categorical, Head, Implicit, Prediction, Quantile, Scalar, pick
from jaxdqn.networks.layers import BatchRenorm
from jaxdqn.networks.passes import Pass
from jaxdqn.networks.torsos import CNN, MLP, Network

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "MLP",
    "BatchRenorm",
    "Categorical",
    "Core",
    "Head",
    "Implicit",
    "Network",
    "Pass",
    "Prediction",
    "Quantile",
    "Scalar",
    "pick",
]
