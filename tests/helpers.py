import json
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

import jaxdqn
from jaxdqn.admission.admit import admit
from jaxdqn.admission.opening import opening
from jaxdqn.envs.config import one_call
from jaxdqn.request.request import make_request

ROOT = Path(__file__).parents[1]

OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""  # gone since

OPTIMISED = jaxdqn.compiler_options("cpu")

TINY = {
    "steps": 2000,
    "env.id": "CartPole-v1",
    "env.num_envs": 4,
    "agent.warmup_steps": 100,
    "agent.batch_size": 16,
    "agent.n_step": 5,
    "agent.replay.capacity": 500,
    "agent.network": "mlp",
    "agent.network.hidden": [16],
    "agent.max_grad_norm": 1.0,
    "agent.lr_schedule": 1,
    "eval.episodes": 2,
    "eval.max_steps": 50,
    "log.every_steps": "10%",
}
"""One small program that most tests share, so that it is compiled once."""

RESAVED = {
    "bare cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf with a mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "empty rows": lambda text: text.replace("\n", "\n" + "," * 16 + "\n\n").encode(),
    "decimal commas": lambda text: ("sep=;\n" + text.replace(",", ";").replace(".", ",")).encode(),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).encode(),
}
"""A table, as spreadsheets save it."""


def tiny(out="out", changes=None, **options):
    overrides = {key: value for key, value in (TINY | (changes or {})).items() if key not in swept(options)}
    return jaxdqn.run(jaxdqn.Trainer(), overrides=overrides, out=out, **{"quiet": True} | options)


@one_call()
def begin(out="out", changes=None, sweep=None, seeds=None, allow_code_change=False):
    """Admits what `tiny` would train and records its start, with nothing compiled or trained."""
    overrides = {key: value for key, value in (TINY | (changes or {})).items() if key not in swept({"sweep": sweep})}
    admitted = admit(make_request(jaxdqn.Trainer(), overrides, seeds, sweep), out and Path(out), allow_code_change)
    with opening(admitted, warn=print):
        return admitted


def swept(options):
    sweep = options.get("sweep") or {}
    return set(sweep) if isinstance(sweep, dict) else set().union(*sweep)


def tiny_arguments(changes=None):
    """The command line for what `tiny` trains."""
    defaults = {"agent.gamma": 0.99, "agent.reward_scale": "auto", "agent.target.every_updates": 100}
    defaults |= {"agent.explorer.epsilon.end": 0.01}
    settings = defaults | TINY | (changes or {})
    return ["train", "cartpole", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]


def spawn(*arguments, before="", **options):
    command = [sys.executable, "-c", f"{before}\nimport jaxdqn.cli; jaxdqn.cli.main()", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=150)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, *processes):
    deadline = time.monotonic() + 200
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def committed(out):
    return sorted(path.parent for path in Path(out).glob("checkpoints/*[0-9]/index.json"))


def policy_bits(out, run):
    with np.load(Path(out) / "policies" / f"{run}.npz") as file:
        return {name: file[name].tobytes() for name in file}


def contents(out):
    """Everything that an experiment yields."""
    tables = {name: (Path(out) / name).read_text() for name in ("metrics.csv", "summary.csv")}
    return tables | {run: policy_bits(out, run) for run in jaxdqn.load_result(out).runs}


def stop_at(step):
    return lambda rows: rows[0]["step"] >= step


def train(trainer, seed=0):
    """The final state and every iteration's metrics, through the pure core."""
    options = OPTIMISED if trainer.resolve().steps >= 20_000 else None
    return jax.jit(
        lambda: jax.lax.scan(trainer.step, trainer.init(seed), jnp.arange(trainer.iterations)), compiler_options=options
    )()


def predict(trainer, state, obs):
    trainer = trainer.resolve()
    return jax.jit(trainer.agent.q_function(trainer.env.build().spec).__call__)(state.agent.online, obs)


def fail_at(step, error=ConnectionError):
    def callback(rows):
        if rows[0]["step"] >= step:
            raise error("the dashboard is down")

    return callback


def snapshot(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def newest_arrays(out):
    """Read by Orbax itself."""
    return ocp.load(committed(out)[-1].resolve() / "state", checkpointable_name=None)


def as_on_a_gpu(monkeypatch):
    """Takes each choice between platforms as an accelerator would, here on the CPU."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, default, **_: default(*arguments))
