from .base import Leaf as Leaf
from .base import Spec as Spec
from .base import TimeStep as TimeStep
from .base import VectorEnv as VectorEnv
from .config import Env as Env
