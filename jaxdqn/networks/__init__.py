"""Q-networks: input scaling, a torso and a head."""

from jaxdqn.networks.heads import Categorical, Head, Implicit, Prediction, Quantile, Scalar, pick
from jaxdqn.networks.torsos import CNN, MLP, Network

__all__ = [
    "CNN",
    "MLP",
    "Categorical",
    "Head",
    "Implicit",
    "Network",
    "Prediction",
    "Quantile",
    "Scalar",
    "pick",
]
