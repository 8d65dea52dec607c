import sys
from pathlib import Path

import ale_py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdqn
from jaxdqn.envs.host import env as host
from jaxdqn.training.loop import Loop
from tests import toys
from tests.helpers import contents, newest_arrays, stop_at, tiny

COUNTER = {
    "env.id": "gymnasium:HostCounter-v0",
    "steps": 400,
    "agent.replay.capacity": 400,
    "log.every_steps": 28,
}


@pytest.mark.slow
def test_no_reset_step_is_stored_and_no_transition_spans_a_resume():
    tiny("out", COUNTER, callbacks=[stop_at(168)])
    before = newest_arrays("out")
    assert tiny("out", COUNTER).summary.status[0] == "finished"
    rows = np.asarray(newest_arrays("out")["agent-memory-rows"][0])
    np.testing.assert_array_equal(rows[:164], before["agent-memory-rows"][0, :164])
    obs, following = (rows[:, columns].view(np.float32).reshape(100, 4, 2) for columns in (slice(2, 4), slice(4, 6)))
    np.testing.assert_array_equal(following, obs + [1, 0])
    np.testing.assert_array_equal(obs[:, 0, 0], [*np.arange(42) % 5, *np.arange(58) % 5])
    continues = (following[:-1] == obs[1:]).all(-1)
    np.testing.assert_array_equal(rows[:-4, 1].reshape(99, 4) & 3 == 0, continues)


@pytest.mark.slow
def test_seeds_repeat_and_differ():
    for out in "ab":
        tiny(out, {"env.id": "gymnasium:CartPole-v1", "steps": 400}, seeds=2)
    assert contents("a") == contents("b") and contents("a")[0] != contents("a")[1]


@pytest.mark.slow
def test_the_callback_for_accelerators_gives_the_same_run(monkeypatch):
    tiny("lent", COUNTER)
    monkeypatch.setattr(host, "buffer_callback", lambda *_, **__: None)
    choose = jax.lax.platform_dependent
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *a, cpu, default: choose(*a, cpu=cpu or default, default=default)
    )
    tiny("copied", COUNTER)
    assert contents("lent") == contents("copied")


@pytest.mark.slow
def test_an_environment_that_raises_leaves_the_last_checkpoint_whole(monkeypatch, caplog):
    monkeypatch.setattr(toys.HostCounter, "fail_after", 250)
    with pytest.raises(jaxdqn.RunError, match="the simulator fell over"):
        tiny("out", COUNTER | {"checkpoint.seconds": 0})
    assert "toys.py" in caplog.text  # the traceback
    toys.HostCounter.fail_after, steps = float("inf"), []
    result = tiny("out", COUNTER, callbacks=[lambda rows: steps.append(rows[0]["step"])])
    assert steps[0] > 100 and result.metrics.step.is_unique and result.summary.status[0] == "finished"


def test_an_id_can_name_a_module_in_the_working_directory(monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    Path("my_games.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'tests.toys:HostCounter')\n")
    assert jaxdqn.Env(id="gymnasium:my_games:Mine-v0").build().spec.leaves[0].shape == (2,)


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(jaxdqn.InputError, match=r"pip install .*\[atari\]"):
        jaxdqn.Env(id="gymnasium:ALE/Breakout-v5").build()


@pytest.mark.slow
def test_stored_pong_matches_a_plain_emulator_loop():
    for limit, ticks in ((27_000, 1150), (60, 150)):
        env = {"id": "gymnasium:ALE/Pong-v5", "num_envs": 1, "sticky_actions": 0, "frame_stack": 4}
        agent = jaxdqn.DQN(
            network=jaxdqn.MLP(hidden=[]),
            warmup_steps=ticks,
            replay={"capacity": ticks},
            explorer={"epsilon": 1},
        )
        trainer = jaxdqn.Trainer(env | {"options": {"max_num_frames_per_episode": 4 * limit}}, agent=agent)
        loop, memory = Loop(trainer.resolve()), jax.jit(trainer.init)(0).agent.memory

        class Every(jaxdqn.replay.Replay):
            def draw(self, spec, state, key, ticks, size):
                return jnp.arange(size), jnp.ones(size)

        batch = jax.device_get(Every(capacity=ticks).sample(loop.spec, memory, None, ticks, ticks, 1, 1.0))

        ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0)
        ale.loadROM(ale_py.roms.get_rom_path("pong"))

        def shrink(screen):
            # Area averaging: both sides of the screen become a multiple of 84, then blocks are averaged.
            return screen.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean((1, 3))

        ends, age, pooled = 0, 0, None
        for tick in range(ticks):
            if age == 0:
                ale.reset_game()
                frames = [shrink(ale.getScreenGrayscale())] * 4
            np.testing.assert_allclose(batch.obs[tick], np.stack(frames, -1), atol=1, err_msg=f"step {tick}")
            reward, screens = 0, []
            for _ in range(4):
                reward += ale.act(ale.getMinimalActionSet()[batch.action[tick]])
                screens.append(ale.getScreenGrayscale())
            # At its frame limit, ale-py stops before it reads the last screen, and pools the previous step's.
            pooled = np.maximum(screens[-2], pooled if age + 1 == limit else screens[-1])
            frames, age = [*frames[1:], shrink(pooled)], age + 1
            assert (batch.reward[tick], batch.discount[tick] == 0) == (reward, ale.game_over())
            if not ale.game_over():
                np.testing.assert_allclose(batch.next_obs[tick], np.stack(frames, -1), atol=1, err_msg=f"step {tick}")
            if ale.game_over() or age == limit:
                ends, age = ends + 1, 0
        assert ends and (limit < 100 or batch.reward.sum() < -15)


@pytest.mark.slow
def test_pong_trains_resumes_and_plays():
    overrides = {
        "steps": 160,
        "agent.warmup_steps": 64,
        "agent.replay.capacity": 200,
        "agent.batch_size": 2,
        "agent.network.hidden": 8,
        "eval": {"every_steps": "100%", "episodes": 1, "max_steps": 5},
    }
    assert jaxdqn.run("atari", overrides=overrides, out="out", callbacks=[stop_at(96)]).summary.step[0] == 96
    summary = jaxdqn.run("atari", overrides=overrides, out="out").summary
    assert (summary.status[0], summary.updates[0]) == ("finished", 24)
    assert Image.open(jaxdqn.play("out", max_steps=30)[0]).n_frames > 10
