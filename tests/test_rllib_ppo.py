"""The benchmark's PPO has our policy, and RLlib trains on our environments."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import ray_dialog
from benchmarks.experiments import load_experiment
from benchmarks.rates import compute_learning_curve
from ray_dialog.distributed.ray_runtime import connect_ray
from ray_dialog.encoding.collation import Batch
from tests.helpers import TINY_OVERRIDES, assert_close, compute_logits

ARGUMENTS = "demo-multi-turn", *TINY_OVERRIDES, "model.max_response_tokens=20", "model.window=256"


@pytest.mark.slow
@torch.no_grad()
def test_the_module_has_our_logits_in_training_and_in_sampling():
    from benchmarks.baselines.rllib_ppo import LstmModule  # RLlib is slow to import

    experiment = load_experiment(ARGUMENTS)
    env = ray_dialog.create_gym_env(ARGUMENTS[0], ARGUMENTS[1:])
    row = experiment.splits["train"].rows[0]
    steps = [env.reset(options={"dialog_index": 0})[0]]
    steps += [env.step(token)[0] for target in row.targets for token in target.tokens]
    observations = torch.stack(list(map(torch.from_numpy, steps[:-1])))
    module = LstmModule(
        observation_space=env.observation_space,
        action_space=env.action_space,
        model_config={"spec": experiment.config.spec, "weights": experiment.initial_weights},
    )
    expected = compute_logits(module.policy.eval(), Batch.from_rows([row]))
    assert_close(module.forward_train({"obs": observations})["action_dist_inputs"], expected)
    for indices in torch.arange(len(observations)).unfold(0, 3, 2).flip(1):
        output = module.forward_exploration({"obs": observations[indices]})
        assert_close(output["action_dist_inputs"], expected[indices])


@pytest.mark.ray
def test_stock_ppo_updates_its_default_network(tmp_path, monkeypatch):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune import register_env

    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    env = ray_dialog.create_gym_env(ARGUMENTS[0], ARGUMENTS[1:])
    config = PPOConfig().environment("dialog").env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    with connect_ray(None, 1):
        register_env("dialog", lambda _: env.create_copy())
        algorithm = config.build_algo()
        weights = parameters_to_vector(algorithm.get_module().parameters())
        algorithm.train()
        change = parameters_to_vector(algorithm.get_module().parameters()) - weights
        algorithm.stop()
    assert 0 < change.abs().max() < 1


def test_our_learning_curve_excludes_phi_and_validation():
    def make_record(stage, seconds, success):
        validation = {"validation": {"dialog_success": success}, "validation_seconds": 1}
        return {"stage": stage, "seconds": seconds} | (validation if success else {})

    points = ("phi", 10, 50), ("main", 12, None), ("main", 15, 70), ("main", 20, 90)
    assert compute_learning_curve([make_record(*point) for point in points]) == [(4, 70), (8, 90)]
