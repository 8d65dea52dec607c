"""Refuses a GPU under the versions of XLA that compute networks wrongly on one.

Before jaxlib 0.11.2, `c * (x @ w + b)` can become `c * (x @ w) + b` (openxla/xla#46110), and a bias can be added along
the wrong axis of a square product (openxla/xla#46897). Neither raises an error.
"""

import sys

import jax
import jaxlib.version

from jaxdqn.errors import InputError

FIRST_SOUND = (0, 11, 2)


def how_to_get_cuda() -> str:
    wanted = '"jax[cuda]>=0.11.2,<0.12"'
    if sys.version_info >= (3, 12):
        return f"pip install -U {wanted}"
    new_environment = "python3.12 -m venv .venv-gpu"  # that jax needs Python 3.12
    return f"in the jaxdqn checkout, {new_environment} && .venv-gpu/bin/pip install . {wanted}"


def check_compiler(platform: str | None = None) -> None:
    """Raises if `platform` (by default, JAX's default backend) is a GPU and this jaxlib miscompiles for GPUs."""
    if jaxlib.version.__version_info__ < FIRST_SOUND and (platform or jax.default_backend()) == "gpu":
        raise InputError(
            f"jaxlib {jaxlib.version.__version__} computes some networks wrongly on a GPU, so jaxdqn does not use it "
            f"there. To mend that: {how_to_get_cuda()}\nTo stay on the CPU instead, set JAX_PLATFORMS=cpu."
        )
