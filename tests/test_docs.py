"""The examples in the docs run, and the links resolve."""

import re
import runpy
import shlex
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ray_dialog
from benchmarks import judge
from benchmarks.chat_server import FaultInjector, serve_chat
from tests.helpers import read_metrics, train_tiny

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
EXAMPLE_PATTERN = re.compile(r"^```python\n# (\w+)\.py\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = {name: code for text in PAGES.values() for name, code in EXAMPLE_PATTERN.findall(text)}


@pytest.fixture
def example_modules(tmp_path, monkeypatch):
    """Write each example to the working directory, under the file name in its first line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, code in EXAMPLES.items():
        Path(f"{name}.py").write_text(code, encoding="utf-8")
    yield
    for name in EXAMPLES:
        sys.modules.pop(name, None)


def find_documented_overrides(module_name):
    """Return the overrides of the documented command that uses `module_name`."""
    pattern = rf"^ray-dialog train \w+ (.*={module_name}:.*) --out \S+$"
    (arguments,) = re.findall(pattern, PAGES[ROOT / "docs/extending.md"], re.MULTILINE)
    return shlex.split(arguments)


def read_rl_rewards(run_directory):
    return [record["reward"] for record in read_metrics(run_directory) if record["phase"] == "rl"]


@pytest.mark.slow
@pytest.mark.usefixtures("example_modules")
def test_the_algorithm_example_increases_its_reward(tmp_path):
    overrides = "train.epochs=8", "train.validate_every=8", "train.lr=0.03", "algorithm.samples=8"
    size = "data.max_dialogs=2", "model.max_response_tokens=8"
    train_tiny(tmp_path / "run", *find_documented_overrides("reinforce"), *overrides, *size)
    rewards = read_rl_rewards(tmp_path / "run")
    assert read_metrics(tmp_path / "run")[0]["stage"] == "phi"
    assert sum(rewards[-2:]) > 1.5 * sum(rewards[:2]) > 0


@pytest.mark.usefixtures("example_modules")
def test_the_token_reward_example_exceeds_the_constant_penalty(tmp_path):
    """Both runs take their first samples from the same weights."""
    size = "train.max_steps=6", "model.max_response_tokens=4"
    train_tiny(tmp_path / "custom", *find_documented_overrides("token_rewards"), *size)
    train_tiny(tmp_path / "constant", "algorithm.reward=error", *size)
    assert read_rl_rewards(tmp_path / "custom")[0] > read_rl_rewards(tmp_path / "constant")[0]


@pytest.mark.usefixtures("example_modules")
def test_the_task_and_response_reward_examples_train(tmp_path):
    with closing(sqlite3.connect("tickets.db")) as connection, connection:
        connection.execute("CREATE TABLE tickets (id, question, answer)")
        rows = [(number, f"ticket {number}", f"closed {number}") for number in range(9)]
        connection.executemany("INSERT INTO tickets VALUES (?, ?, ?)", rows)
    overrides = find_documented_overrides("tickets") + find_documented_overrides("response_rewards")
    train_tiny(tmp_path / "run", *overrides, "train.epochs=1")
    assert read_rl_rewards(tmp_path / "run")
    (predictions,) = (tmp_path / "run/predictions").iterdir()
    assert "ticket " in predictions.read_text(encoding="utf-8")


@pytest.mark.usefixtures("example_modules")
def test_the_callback_example_prints_each_step(tmp_path, capsys):
    callback = runpy.run_path("callbacks.py")["PrintLoss"]()
    size = "train.max_steps=3", "model.max_response_tokens=4"
    train_tiny(tmp_path / "run", "algorithm.name=supervised", *size, callback=callback)
    expected = [f"{record['step']} {record['loss']}" for record in read_metrics(tmp_path / "run")]
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.slow
@pytest.mark.usefixtures("example_modules")
def test_the_environment_example_learns_what_its_logs_lack():
    runpy.run_path("shop.py", run_name="__main__")
    judge.write_shop_example(Path())
    overrides = "cluster.mode=local", "cluster.lm_threads=1", "cluster.rl_threads=1"
    size = "train.max_steps=130", "train.validate_every=8", "train.test=false"
    result = ray_dialog.train("shop.yaml", [*overrides, *size], out="run")
    assert result["validation"]["dialog_success"] > 95 > result["phi_validation"]["dialog_success"]


@pytest.mark.slow
@pytest.mark.usefixtures("example_modules")
def test_the_environment_example_has_the_same_weights_through_a_faulty_judge(tmp_path):
    """A few steps of benchmarks/judge.py."""
    judge.write_shop_example(tmp_path)
    runpy.run_path("shop.py", run_name="__main__")
    common = "cluster.mode=local", "cluster.lm_threads=1", "cluster.rl_threads=1"
    common += "data.max_dialogs=16", "train.test=false", "train.validate_every=99"
    ray_dialog.train(
        "shop.yaml",
        [*common, "algorithm.name=supervised", "train.epochs=60", "train.lr=0.02"],
        out="phi",
    )
    faulty_judge, hashes = FaultInjector(judge.grade_episode, 0.08, 0.05, 0.01), set()
    for index, responder in enumerate((judge.grade_episode, faulty_judge)):
        with serve_chat(responder) as server:
            overrides = *common, *judge.make_shop_overrides(server.url), "model.init_from=phi"
            hashes.add(
                ray_dialog.train("shop.yaml", overrides, out=f"run{index}")["weights_sha256"]
            )
    assert len(hashes) == 1
    assert faulty_judge.counts.keys() > set(FaultInjector.FAULTS)
    for record in read_metrics(tmp_path / "run1"):
        assert 0 < record["reward"] == pytest.approx(record["model_reward"])
        assert record["model_reward"] <= record["outcome"] < 1


def test_every_example_module_has_a_test():
    assert set(EXAMPLES) == {
        "callbacks",
        "reinforce",
        "response_rewards",
        "shop",
        "tickets",
        "token_rewards",
    }


def find_anchors(text):
    """Return the anchors that GitHub generates for the headings of a page."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken_links = []
    for page, text in PAGES.items():
        for file_name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", text):
            target = (page.parent / file_name).resolve() if file_name else page
            if not target.exists() or (anchor and anchor not in find_anchors(PAGES[target])):
                broken_links.append(f"{page.name}: {file_name}#{anchor}")
    assert broken_links == []
