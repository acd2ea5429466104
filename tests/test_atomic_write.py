"""Files that may quote dialogs are replaced atomically, and are private to their owner."""

import os
import stat

import pytest

import ray_dialog
from ray_dialog.atomic_write import replace_atomically
from ray_dialog.tasks.cache import load_or_build
from tests.chats import make_records, write_jsonl
from tests.helpers import train_tiny


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_file_is_private_before_it_has_content_and_an_existing_directory_is_unchanged(tmp_path):
    tmp_path.chmod(0o755)
    path = tmp_path / "data.jsonl"
    path.write_text("old")
    (tmp_path / "data.jsonl.partial").write_text("left by a crash")
    with replace_atomically(path) as partial_path:
        assert (get_mode(partial_path), partial_path.read_text()) == (0o600, "")
        partial_path.write_text("new")
    assert (get_mode(path), path.read_text(), get_mode(tmp_path)) == (0o600, "new", 0o755)


def test_converted_and_cached_data_are_private(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "chats.jsonl", make_records(8))
    ray_dialog.convert_data(source, out=tmp_path / "new/converted.jsonl")
    monkeypatch.setenv("RAY_DIALOG_CACHE", str(tmp_path))
    load_or_build("corpus", [source], lambda: ["text"])
    for path in (tmp_path / "new/converted.jsonl", *tmp_path.glob("prepared/*.json")):
        assert (get_mode(path), get_mode(path.parent)) == (0o600, 0o700)


def test_a_run_is_private(tmp_path):
    run = tmp_path / "run"
    train_tiny(run, "algorithm.name=supervised", "train.epochs=1")
    paths = [*run.glob("model/*"), *run.glob("checkpoints/*"), *run.glob("predictions/*")]
    assert {path.parent.name for path in paths} == {"model", "checkpoints", "predictions"}
    assert (get_mode(run), set(map(get_mode, paths))) == (0o700, {0o600})
