import errno
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn.store import arrays
from tests.helpers import committed, contents, snapshot, stop_at, tiny

ODD_NAMES = ["a [b]", "c\\d", "*?", "50% #1 {x}", "gs:", "é\n", "x.__lock", os.fsdecode(b"\xff")]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_arrays_stay_inside_any_legal_path(name):
    values = {"a": np.arange(6).reshape(3, 2), "b/c": np.zeros(3, bool), "d": np.ones((3, 2), jnp.bfloat16)}
    arrays.write(Path(name, "state"), values, host=0)
    assert os.listdir() == [name]
    found = arrays.read(Path(name).rename("moved") / "state", list(values), slice(1, 3))
    assert all(found[k].dtype == x.dtype and np.array_equal(found[k], x[1:]) for k, x in values.items())


def test_a_run_resumes_under_an_odd_path():
    out = Path("sweep [1]", "lr\\2")
    tiny(out, callbacks=[stop_at(600)])
    seen = []
    tiny(out, callbacks=[seen.extend])
    assert os.listdir() == [out.parts[0]] and os.listdir(out.parent) == [out.name]
    tiny("whole")
    assert seen[0]["step"] == 600 and contents(out) == contents("whole")


def test_a_damaged_checkpoint_is_named_and_a_moved_directory_resumes(capsys):
    tiny("whole")
    tiny(changes={"checkpoint.seconds": 0}, callbacks=[stop_at(1000)])
    moved = Path("out").rename("a [moved] folder")
    damaged = committed(moved)[-1]
    largest = max((path for path in damaged.rglob("d/*") if path.is_file()), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with open(moved / "record/rows-1.jsonl", "a") as file:
        file.write('[{"run":0,"st')
    seen = []
    tiny(moved, callbacks=[seen.extend])
    assert f"{damaged} is damaged" in capsys.readouterr().err
    assert 200 < seen[0]["step"] <= 1000 and contents(moved) == contents("whole")


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


async def write_nothing(*_, **__):
    return []


@pytest.mark.parametrize(
    ("where", "fault"),
    [
        ("arrays._open_store", full),
        ("checkpoints.replace_file", full),
        ("arrays._EveryHostWrites.serialize", write_nothing),
    ],
    ids=["arrays", "index", "unreadable"],
)
def test_a_failed_save_is_reported_and_leaves_the_last_good_one(where, fault, monkeypatch, capsys):
    def break_saving(rows):
        patch.setattr(f"jaxdqn.store.{where}", fault)

    tiny("whole")
    tiny(callbacks=[stop_at(400)])
    good = snapshot("out/checkpoints")
    with monkeypatch.context() as patch:
        tiny(changes={"checkpoint.keep": 1}, callbacks=[break_saving, stop_at(800)])
    assert "Could not save a checkpoint" in capsys.readouterr().err and snapshot("out/checkpoints") == good
    with monkeypatch.context() as patch:
        patch.setattr("jaxdqn.store.journal.encode", full)
        with pytest.raises(jaxdqn.RunError, match="No space left.*Make room"):
            tiny()
    tiny()
    assert contents("out") == contents("whole")


def test_only_what_was_written_here_is_deleted():
    tiny(callbacks=[stop_at(400)])
    root, (first,) = Path("out/checkpoints"), committed("out")
    for name in ("7", "000050", "000051/state", "2024.01", "²"):
        (root / name).mkdir(parents=True)
        (root / name / "notes.txt").write_text("mine")
    (root / "000050/index.json").write_text("[1]")
    (root / "000052").write_text("a file")
    shutil.copytree(first, root / "000060")
    (first / "notes.txt").write_text("mine too")
    ours = [first / "state", first / "index.json"]
    theirs = {path: data for path, data in snapshot(root).items() if not any(map(path.is_relative_to, ours))}
    (root / "000009.jaxdqn-unfinished/state").mkdir(parents=True)
    tiny(changes={"checkpoint.seconds": 0, "checkpoint.keep": 1})
    assert theirs.items() <= snapshot(root).items()
    assert not any(path.exists() for path in [*ours, root / "000009.jaxdqn-unfinished"])


@pytest.mark.parametrize("shape", [(1,), (3, 700), (37, 5, 3), (2, 3, 300), (1000,)])
def test_a_wrong_byte_anywhere_is_noticed_before_a_checkpoint_counts(shape, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 256)
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    visits = np.zeros(shape, int)
    for index in arrays._chunks(values):
        visits[index] += 1
        assert values[index].flags.c_contiguous and values[index].nbytes <= 256
    assert (visits == 1).all()
    arrays.write(Path("state"), {"x": values}, host=0)
    values.view(np.uint8).flat[-1] ^= 1
    with pytest.raises(OSError, match="x reads back differently"):
        arrays._check_readable(Path("state"), {"x": values})


def test_without_a_final_checkpoint_a_stopped_run_still_resumes_and_all_else_is_the_same():
    tiny("whole")
    tiny("bare", {"checkpoint.final": False})
    assert not committed("bare") and contents("bare") == contents("whole")
    tiny(changes={"checkpoint.final": False}, callbacks=[stop_at(600)])
    seen = []
    tiny(changes={"checkpoint.final": False}, callbacks=[seen.extend])
    assert seen[0]["step"] == 600 and len(committed("out")) == 1 and contents("out") == contents("whole")
    for out in ("whole", "bare", "out"):
        tiny(out, {"steps": 2400, "checkpoint.final": out == "whole"})
    assert contents("bare") == contents("out") == contents("whole")


def test_loading_says_when_there_is_no_checkpoint_from_the_end():
    tiny("bare", {"checkpoint.final": False})
    with pytest.raises(jaxdqn.InputError, match="checkpoint.final=false"):
        jaxdqn.load_checkpoint("bare")
    for callbacks in ([stop_at(600)], []):
        tiny(changes={"checkpoint.final": False}, callbacks=callbacks)
    with pytest.warns(UserWarning, match="last checkpoint is from step 600"):
        assert jaxdqn.load_checkpoint("out").step == 600
