"""`jaxdqn.export`: converts a saved policy to ONNX with jax2onnx, and checks the model's outputs before writing it."""

import importlib.util
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.errors import InputError, missing_extra
from jaxdqn.networks import units
from jaxdqn.networks.kernels.derivatives import plainly
from jaxdqn.onnx.flattening import Flat, flattened
from jaxdqn.onnx.interface import Interface
from jaxdqn.policy import Policy
from jaxdqn.saved.destinations import destination
from jaxdqn.saved.objects import Overrides
from jaxdqn.saved.policies import load_policy
from jaxdqn.store.files import replace_file
from jaxdqn.store.policies import At, file_name

OPSET = 21


@contextmanager
def _without_side_effects() -> Iterator[None]:
    """Undoes jax2onnx's patch of `jnp.cumsum`, which would change later traces, and mutes its plugin logs."""
    quiet = mock.patch.object(logging.root, "handlers", [logging.NullHandler()])
    with mock.patch.dict(vars(jnp)), quiet, warnings.catch_warnings(action="ignore"):
        yield


def _one_row(interface: Interface) -> Flat:
    """Traces the policy for one row, since a network may take `len` of its input. `vmap` later allows any batch."""

    def row(*arrays: jax.Array) -> list[jax.Array]:
        outputs = interface({name: x[None] for name, x in zip(interface.inputs, arrays, strict=True)})
        return [x[0] for x in outputs.values()]

    with plainly(True):
        return flattened(row, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in interface.inputs.values()))


def _converted(interface: Interface, flat: Flat) -> Any:
    (batch,) = jax.export.symbolic_shape("batch")
    with _without_side_effects():
        import jax2onnx

        return jax2onnx.to_onnx(
            jax.vmap(flat.function),
            [jax.ShapeDtypeStruct((batch, *x.shape), x.dtype) for x in interface.inputs.values()],
            model_name="policy",
            opset=OPSET,
            input_names=list(interface.inputs),
            output_names=interface.outputs,
        )


def _check(content: bytes, interface: Interface, tolerance: float, unit: float) -> None:
    """Raises unless ONNX Runtime matches JAX. The tolerance scales with `unit`, as large terms may sum to a small Q."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # no logging, since a failure also raises
    session, example = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]), interface.example()
    found = dict(zip(interface.outputs, session.run(interface.outputs, example), strict=True))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(interface)(example))
    for name in {"q", "next_carry"} & found.keys():
        scale = np.abs(expected[name]).max(initial=unit if name == "q" else 1, where=np.isfinite(expected[name]))
        if not np.allclose(found[name], expected[name], rtol=0, atol=tolerance * scale):
            raise ValueError(f"its `{name}` differs from the policy's")


def _unit(policy: Policy) -> float:
    extent = policy.weights.extent
    return float(1 if extent is None else units.unit_of(extent)) / policy.q_function.scale


def to_onnx(policy: Policy) -> bytes:
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise missing_extra("ONNX", "onnx")
    policy.check_weights()
    with jax.enable_x64(False):
        interface = Interface(policy)
        flat = _one_row(interface)
        try:
            content = _converted(interface, flat).SerializeToString()
            _check(content, interface, tolerance=5e-2 if flat.was_widened else 1e-4, unit=_unit(policy))
        except Exception as error:  # both libraries raise many types
            reason = str(error).strip()[:300]
            raise InputError(f"this network cannot be converted to ONNX: {reason}\n`jax.export` takes any.") from error
    return content


def export(
    directory: str | os.PathLike[str],
    run: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    at: At = "last",
    overrides: Overrides = None,
    allow_code_change: bool = False,
) -> Path:
    """Writes a saved policy as ONNX, by default in the directory's `exports/`, and returns its path.

    The model takes raw observations at any batch size, and gives `action` and `q`. Needs the `onnx` extra.
    """
    policy = load_policy(directory, run, overrides, at=at, allow_code_change=allow_code_change)
    path = destination(out, Path(directory, "exports"), f"{file_name(run, at)}.onnx")
    content = to_onnx(policy)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
    return path
