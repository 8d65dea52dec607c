"""Q-networks: input scaling, a torso, perhaps a core, and a head."""

from jaxdqn.networks.cores import GRU, LSTM, Core
from jaxdqn.networks.encoders import Hadamax, Impala
from jaxdqn.networks.heads import Categorical, Head, HLGauss, Implicit, Quantile, Scalar
from jaxdqn.networks.layers import BatchRenorm
from jaxdqn.networks.passes import Pass
from jaxdqn.networks.predictions import Prediction, pick
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.torsos import CNN, MLP, Network

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "MLP",
    "BatchRenorm",
    "Categorical",
    "Core",
    "HLGauss",
    "Hadamax",
    "Head",
    "Impala",
    "Implicit",
    "Network",
    "Pass",
    "Prediction",
    "QFunction",
    "Quantile",
    "Scalar",
    "Weights",
    "pick",
]
