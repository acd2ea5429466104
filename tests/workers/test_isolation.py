"""Workers leave the caller's process unchanged, and receive no ground truth."""

import io
import os
import pickle
import subprocess
import sys

import pytest
import torch

import ray_dialog
from ray_dialog.distributed.executor import LocalExecutor
from ray_dialog.tasks.evaluator import TaskEvaluator
from ray_dialog.tasks.multiwoz.corpus import MultiWozCorpus
from ray_dialog.tasks.multiwoz.evaluation.scoring import DialogGroundTruth
from ray_dialog.workers.allocator import _limit_kernel_caches
from ray_dialog.workers.sampler import Sampler
from tests.chats import make_chat_overrides, make_user_message, write_chats
from tests.helpers import (
    TINY_OVERRIDES,
    CrashAfter,
    CrashError,
    ExperimentFixture,
    make_multiwoz_overrides,
    train_tiny,
)

KERNEL_CACHE_VARIABLES = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
GROUND_TRUTH_TYPES = TaskEvaluator, DialogGroundTruth, MultiWozCorpus

# A new interpreter is needed, since an earlier test may already have set any variable.
ENVIRONMENT_CHECK = """
import os, sys
import torch._dynamo  # sets TORCHINDUCTOR_CACHE_DIR; creating any optimizer imports it

expected = dict(os.environ)

def check_environment(operation):
    assert dict(os.environ) == expected, (operation, os.environ.items() ^ expected.items())

import ray_dialog
for name in ray_dialog.__all__:
    getattr(ray_dialog, name)
    check_environment(name)
ray_dialog.train("demo", sys.argv[2:], out=sys.argv[1])
check_environment("train")
ray_dialog.evaluate(sys.argv[1])
check_environment("evaluate")
ray_dialog.load(sys.argv[1]).respond([{"role": "user", "content": "hi"}])
check_environment("respond")
assert "ray" not in sys.modules
"""


def get_process_state():
    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "deterministic mode": torch.get_deterministic_debug_mode(),
        "fill memory": torch.utils.deterministic.fill_uninitialized_memory,
        "rng": torch.get_rng_state().tolist(),
    }


def find_ground_truth_types(value):
    """Return those of `GROUND_TRUTH_TYPES` that have an instance in the pickle of `value`."""
    pickled_types = set()

    class TypeRecorder(pickle.Pickler):
        def persistent_id(self, item):
            pickled_types.add(type(item))

    TypeRecorder(io.BytesIO()).dump(value)
    return {base for base in GROUND_TRUTH_TYPES for t in pickled_types if issubclass(t, base)}


@pytest.mark.slow
def test_imports_and_local_mode_leave_the_environment_of_a_new_process_unchanged(tmp_path):
    environment = {name: os.environ[name] for name in ("RAY_DIALOG_CACHE", "CUDA_VISIBLE_DEVICES")}
    arguments = [tmp_path, *TINY_OVERRIDES, "train.max_steps=3"]
    command = [sys.executable, "-c", ENVIRONMENT_CHECK, *arguments]
    subprocess.run(command, env=environment, check=True, timeout=300)


def test_local_mode_restores_the_process_state_after_a_crash_and_after_a_run(tmp_path):
    overrides = "train.max_steps=3", "cluster.lm_threads=2"
    ExperimentFixture().create_learner()  # torch sets a variable when it first creates an optimizer
    expected = get_process_state()
    with pytest.raises(CrashError):
        train_tiny(tmp_path, *overrides, callback=CrashAfter(2))
    assert get_process_state() == expected
    train_tiny(tmp_path, *overrides)
    assert get_process_state() == expected
    ray_dialog.load(tmp_path).respond([make_user_message("hi")])
    assert get_process_state() == expected


def test_kernel_cache_limits_are_temporary_defaults(monkeypatch):
    unset_variable, user_variable = KERNEL_CACHE_VARIABLES
    monkeypatch.delenv(unset_variable, raising=False)
    monkeypatch.setenv(user_variable, "7")
    with _limit_kernel_caches():
        assert list(map(os.environ.get, KERNEL_CACHE_VARIABLES)) == ["64", "7"]
    assert list(map(os.environ.get, KERNEL_CACHE_VARIABLES)) == [None, "7"]


def test_workers_receive_no_multiwoz_ground_truth(multiwoz_directory, tmp_path, monkeypatch):
    submit_call, calls = LocalExecutor.submit_call, []

    def record_call(executor, worker_class, method, *args):
        def call_method(worker, *args):
            calls.append((method, worker.config, args))
            return method(worker, *args)

        return submit_call(executor, worker_class, call_method, *args)

    monkeypatch.setattr(LocalExecutor, "submit_call", record_call)
    overrides = *make_multiwoz_overrides(multiwoz_directory), "model.max_response_tokens=4"
    train_tiny(tmp_path / "run", *overrides, "train.max_steps=3")
    ray_dialog.evaluate(tmp_path / "run", split="test")
    method_names = {method.__name__ for method, *_ in calls}
    assert method_names >= {"run_dialogs", "score_episodes", "compute_rl_gradients"}
    assert not find_ground_truth_types([(config, args) for _, config, args in calls])
    dialogs = [d for method, _, args in calls if method is Sampler.run_dialogs for d in args[1]]
    annotations = {(t.results, t.response, t.belief) for dialog in dialogs for t in dialog.turns}
    assert annotations == {((), "", None)}

    evaluator = calls[0][1].task.create_evaluator(["test"])
    assert find_ground_truth_types(evaluator) == {TaskEvaluator, DialogGroundTruth}


def test_a_pickled_chat_task_holds_no_dialogs(tmp_path):
    fixture = ExperimentFixture(*make_chat_overrides(write_chats(tmp_path / "chats.jsonl")))
    text = fixture.dialogs[0].turns[0].user.encode()
    assert text in pickle.dumps(fixture.dialogs[0])
    assert text not in pickle.dumps(fixture.config)
    assert len(pickle.dumps(fixture.task)) < 2000
