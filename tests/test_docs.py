"""Runs the examples of the README and the docs, with fewer steps and seeds."""

import dataclasses
import importlib
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxdqn
from jaxdqn import cli
from jaxdqn.request.request import make_request
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        for number, (language, text) in enumerate(re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)):
            if language in ("python", "toml") or (language == "sh" and "jaxdqn train" in text):
                yield pytest.param(
                    language, text, id=f"{page.stem}-{number}", marks=[] if page == PAGES[0] else pytest.mark.slow
                )


def shortened(*arguments):
    request = make_request(*arguments)
    steps = max(1200, 4 * request.base.env.num_envs)
    base = request.base.update({"steps": steps, "eval": {"every_steps": "100%", "max_steps": 20, "episodes": 2}})
    return dataclasses.replace(request, base=base, seeds=request.seeds[:2], points=request.points[:2])


@pytest.mark.parametrize(("language", "text"), list(examples()))
def test_an_example_runs(language, text, monkeypatch):
    monkeypatch.setattr(importlib.import_module("jaxdqn.experiment"), "make_request", shortened)
    monkeypatch.setattr(
        "jaxdqn.runtime.compiled.compiler_options", lambda *_, **__: {"xla_backend_optimization_level": 0}
    )
    path = Path("example")
    if "jaxdqn export" in text:
        pytest.importorskip("jax2onnx")
    text = text.replace("n_trials=6", "n_trials=1").replace("--at 20000", "--at 1200")
    path.write_text(text)
    if language == "python":
        names = runpy.run_path(str(path), run_name="__main__")
    if "jaxdqn.scan" in text:  # a random policy balances the pole for 22 steps
        assert names["returns"].min() > 50 and np.isfinite(names["losses"]).all()
        assert not np.array_equal(*names["losses"])
        return
    for command in (
        re.findall(r"\bjaxdqn (\w.*)", text) if language == "sh" else ["train example"] * (language == "toml")
    ):
        monkeypatch.setattr(sys, "argv", ["jaxdqn", *shlex.split(command, comments=True)])
        cli.main()
    statuses = [status for table in Path().rglob("summary.csv") for status in pd.read_csv(table).status]
    assert set(statuses) == {"finished"}


@pytest.mark.parametrize("name", ["settings", "api"])
def test_a_generated_page_is_current(name):
    assert runpy.run_path(str(ROOT / f"docs/generate_{name}.py"))["page"]() == (ROOT / f"docs/{name}.md").read_text()


def test_every_exported_name_is_on_the_api_page():
    exported = {name for name in jaxdqn.__all__ if not inspect.ismodule(getattr(jaxdqn, name))}
    assert exported <= set(re.findall(r"### `jaxdqn\.(\w+)`", (ROOT / "docs/api.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (target, anchor)
