"""A directory keeps its defaults through a release that changes them, with no list of what changed."""

import jax
import pytest

import jaxdqn
from jaxdqn.admission.older_defaults import kept_by_all
from jaxdqn.admission.reconcile import register
from jaxdqn.agents.dqn_settings import DQNSettings
from jaxdqn.agents.settings import AgentSettings
from jaxdqn.identity import fingerprint
from jaxdqn.request.request import make_request
from jaxdqn.store.manifest import Manifest
from jaxdqn.training.settings import TrainerSettings
from tests.helpers import begin


@pytest.fixture
def upgrade(monkeypatch):
    def to(version):
        versions, defaults = fingerprint.versions() | {"jaxdqn": version}, DQNSettings.defaults
        monkeypatch.setattr(fingerprint, "versions", lambda: versions)
        monkeypatch.setattr(AgentSettings, "gamma", 0.5)
        monkeypatch.setattr(TrainerSettings, "agent", jaxdqn.DQN())
        monkeypatch.setattr(DQNSettings, "defaults", lambda *arguments: defaults(*arguments) | {"lr": 0.125})

    return to


def agents(admitted):
    return [(run.settings.agent.gamma, run.settings.agent.lr) for run in admitted.programs]


def test_the_same_request_finds_its_directory_and_keeps_what_it_left_unset(upgrade):
    first, other = begin(None), begin(None, {"agent.gamma": 0.9})
    upgrade("99")
    for _ in range(2):  # as the upgrade is found, and once it is recorded
        again = begin(None)
        assert again.path == first.path and agents(again) == [(0.99, 3e-3)]
        assert "agent.gamma = 0.99" in again.remarks[0] and "agent.lr = 0.003" in again.remarks[0]
    assert begin(None, {"agent.gamma": 0.9}).path == other.path
    assert begin(None, {"steps": 4000}).path not in (first.path, other.path)
    assert agents(begin(first.path, sweep={"agent.max_grad_norm": [1, 2]})) == [(0.99, 3e-3)] * 2


def test_what_was_set_or_is_set_now_is_never_filled_in(upgrade):
    begin("set", {"agent.gamma": 0.9})
    begin("unset")
    upgrade("99")
    with pytest.raises(jaxdqn.InputError, match="agent.gamma: 0.9 there, 0.5 now"):
        begin("set")
    with pytest.raises(jaxdqn.InputError, match="agent.gamma: 0.99 there, 0.5 now"):
        begin("unset", {"agent.gamma": 0.5})
    assert agents(begin("unset", {"agent.gamma": 0.99})) == agents(begin("unset")) == [(0.99, 3e-3)]


def test_each_point_of_a_sweep_keeps_its_own(upgrade):
    sweep = [{"agent.updates_per_iteration": 1}, {"agent.updates_per_iteration": 4, "agent.gamma": 0.9}]
    begin("out", sweep=sweep)
    upgrade("99")
    again = begin("out", sweep=sweep)
    assert agents(again) == [(0.99, 3e-3), (0.9, 1.5e-3)] and len(again.manifest.runs) == 2


def test_a_point_whose_defaults_have_not_changed_takes_none_from_the_others():
    manifest, asked = Manifest(), make_request(jaxdqn.Trainer("CartPole-v1"), {}, sweep={"agent": ["dqn", "pqn"]})
    register(asked, manifest)
    manifest.settings[0].values["agent"]["lr"], manifest.settings[0].release = 0.25, "0.1"
    assert [run.settings.agent.lr for run in register(asked, manifest)[1]] == [0.25, 1e-3]
    assert len(manifest.runs) == 2 and not kept_by_all(manifest.settings)


def test_a_default_that_the_user_edits_is_a_changed_setting():
    class Mine(jaxdqn.losses.Squared):
        weight: float = 2.0

    begin(changes={"agent.loss": Mine()})
    Mine.weight = 3.0
    with pytest.raises(jaxdqn.InputError, match="agent.loss.weight: 2.0 there, 3.0 now"):
        begin(changes={"agent.loss": Mine()})


def test_what_is_unset_stays_so_through_jaxs_trees():
    env = jax.tree.map(lambda x: x, jaxdqn.Trainer("gymnasium:ALE/Pong-v5")).env
    assert "num_envs" not in env.given() and (env.resolve().frame_skip, env.resolve().sticky_actions) == (4, 0.25)
