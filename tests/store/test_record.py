"""The tables and policies are written from the record, whatever has become of them."""

import shutil
from pathlib import Path

import pytest

import jaxdqn
from tests.helpers import RESAVED, contents, policy_bits, stop_at, tiny

HARMED = RESAVED | {"cut short": lambda text: text[: len(text) // 2].encode(), "emptied": lambda text: b""}


def test_no_row_depends_on_the_table():
    whole = tiny("whole", seeds=2)
    tiny("stopped", seeds=2, callbacks=[stop_at(1000)])
    for name, harm in HARMED.items():
        table = Path(shutil.copytree("whole", name), "metrics.csv")
        table.write_bytes(harm(table.read_text()))
        assert jaxdqn.load_result(name).metrics.equals(whole.metrics), name
        tiny(name, seeds=2)
        assert contents(name) == contents("whole"), name
    Path("stopped/metrics.csv").unlink()
    tiny("stopped", seeds=2, callbacks=[lambda rows: Path("stopped/metrics.csv").write_text("scribbled")])
    assert contents("stopped") == contents("whole")


def test_an_extension_without_checkpoints_keeps_every_row_meanwhile(capsys):
    first = tiny()
    shutil.rmtree("out/checkpoints")
    meanwhile = tiny(changes={"steps": 3000}, callbacks=[stop_at(400)])
    assert meanwhile.metrics.equals(first.metrics) and meanwhile.summary.equals(first.summary)
    assert "trains from the start" in capsys.readouterr().err
    assert jaxdqn.report("out").scores.iqm[0] == first.summary.eval_return[0]
    tiny(changes={"steps": 3000})
    tiny("whole", {"steps": 3000, "horizon": 2000})
    assert contents("out") == contents("whole")


def test_a_last_row_between_logging_points_gives_way_to_the_next():
    cadence = {"log.every_steps": 300, "eval.every_steps": 900, "horizon": 1000}
    assert list(tiny(changes=cadence | {"steps": 1000}).metrics.step) == [300, 600, 900, 1000]
    tiny(changes=cadence | {"steps": 1500})
    tiny("whole", cadence | {"steps": 1500})
    assert contents("out") == contents("whole")


@pytest.mark.parametrize(
    "gone",
    [
        ["summary.csv", "config.toml"],
        ["policies", "checkpoints"],
        ["policies", "record/policies"],
        ["record", "summary.csv"],
    ],
    ids=" ".join,
)
def test_what_is_missing_is_restored_without_training(gone):
    tiny(seeds=2)
    before, trained = contents("out"), []
    for path in (Path("out", name) for name in gone):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    tiny(seeds=2, callbacks=[trained.extend])
    assert contents("out") == before and not trained and Path("out/config.toml").exists()


def test_a_policy_that_was_cut_short_loads_from_the_record():
    tiny()
    before, expected = policy_bits("out", 0), jaxdqn.load_policy("out").q([[0, 0, 0, 0]])
    Path("out/policies/0.npz").write_bytes(Path("out/policies/0.npz").read_bytes()[:500])
    assert (jaxdqn.load_policy("out").q([[0, 0, 0, 0]]) == expected).all()
    tiny()
    assert policy_bits("out", 0) == before


@pytest.mark.parametrize("harm", [lambda data: data[:700], lambda data: data[:700] + bytes(50) + data[750:]])
def test_a_damaged_record_is_made_again_from_a_sound_table(harm):
    tiny()
    journal = Path("out/record/rows-1.jsonl")
    journal.write_bytes(harm(journal.read_bytes()))
    tiny(changes={"steps": 3000})
    Path("out/metrics.csv").unlink()
    tiny(changes={"steps": 3000})
    tiny("whole", {"steps": 3000, "horizon": 2000})
    assert contents("out") == contents("whole")
