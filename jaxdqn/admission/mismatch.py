"""The refusal after which `run` may try another directory."""

from jaxdqn.errors import InputError


class Mismatch(InputError):
    """The directory holds a different experiment. The message is shown after the directory's name."""
