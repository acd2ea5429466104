"""RLlib's PPO on a `DialogEnv`, with our LSTM as its policy and φ as its initial weights."""

from collections.abc import Sequence
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune import register_env
from ray.tune.trainable import trainable
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import ray_dialog
from benchmarks.experiments import load_experiment
from ray_dialog.distributed.ray_runtime import connect_ray
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.models.factory import build_policy
from ray_dialog.models.weights import load_weights
from ray_dialog.patching import override_attribute
from ray_dialog.rollouts.gym_env import PADDING
from ray_dialog.rollouts.runner import DialogRunner
from ray_dialog.workers.allocator import tune_allocator

PPO_OPTIONS = {
    "lr": 3e-4,
    "gamma": 0.95,
    "lambda_": 0.95,
    "train_batch_size_per_learner": 4096,
    "minibatch_size": 512,
    "num_epochs": 2,
    "clip_param": 0.2,
    "grad_clip": 1.0,
    "use_kl_loss": False,
    # Consecutive steps of a response share one pass of the encoder and the decoder.
    "shuffle_batch_per_epoch": False,
}
_ENVS_PER_RUNNER = 32


class LstmModule(TorchRLModule, ValueFunctionAPI):
    """`model_config` has an LSTM's `spec` and `weights`. The critic reads its decoder's state."""

    def setup(self) -> None:
        tune_allocator()
        self._spec = self.model_config["spec"]
        self.policy = build_policy(self._spec)
        load_weights(self.policy, self.model_config["weights"])
        units, delimiters = self._spec.settings.units, self._spec.vocabulary.message_delimiters
        self.critic = nn.Sequential(nn.Linear(units, units), nn.Tanh(), nn.Linear(units, 1))
        roles = delimiters.system, delimiters.user, delimiters.result, delimiters.assistant
        self._marker_ids = torch.tensor([role.prefix[0] for role in roles])
        self._encoded_contexts: dict[bytes, Tensor] = {}

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._encoded_contexts = {}

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        logits, _hidden = self._run_policy(batch[Columns.OBS], uses_cache=True)
        return {Columns.ACTION_DIST_INPUTS: logits}

    def _forward_train(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        logits, hidden = self._run_policy(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: hidden}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            with torch.no_grad():
                embeddings = self._run_policy(batch[Columns.OBS])[1]
        return self.critic(embeddings.detach()).squeeze(-1)

    def _run_policy(self, observations: Tensor, uses_cache: bool = False) -> tuple[Tensor, Tensor]:
        """Return the next token's logits and the decoder's state at each observation."""
        self.policy.eval()  # dropout would distort PPO's probability ratio
        window = self._spec.settings.window_tokens
        # Only the last of consecutive observations that extend one response is decoded.
        lengths = (observations[:, window:] != PADDING).sum(1)
        differences = (observations[1:] != observations[:-1]).sum(1)
        is_extended = (differences == 1) & (lengths[1:] == lengths[:-1] + 1)
        is_last = torch.cat([~is_extended, torch.tensor([True])])
        response_index = is_last.cumsum(0) - is_last.long()
        contexts, inputs = observations[is_last].long().tensor_split([window], 1)
        batch = self._build_batch(contexts, inputs)
        if uses_cache:
            encoder_output = self._encode_new_contexts(batch, contexts, inputs)
        else:
            encoder_output = self.policy.encode_batch(batch)
        decoder, responses = self.policy.response_decoder, batch.gold
        states = decoder.compute_states(batch, encoder_output, responses)
        indices = (responses.last_index - responses.lengths)[response_index] + lengths
        attention = None if states.attention is None else states.attention[indices]
        states = states._replace(hidden=states.hidden[indices], attention=attention)
        return decoder.head(states), states.hidden

    def _build_batch(self, contexts: Tensor, inputs: Tensor) -> Batch:
        context_lengths, indices = (contexts != PADDING).sum(1), torch.arange(len(contexts))
        contexts = contexts[:, : context_lengths.max()]
        line = torch.isin(contexts, self._marker_ids).cumsum(1).where(contexts != PADDING, -1)
        is_input = inputs != PADDING
        # Teacher forcing drops each response's last token, so that one is arbitrary.
        responses = PackedResponses(inputs.roll(-1, 1)[is_input], is_input.sum(1), indices)
        context, start, keyword = contexts.clamp(min=0), inputs[:, 0], is_input[is_input]
        return Batch(
            context, line, line, indices, context_lengths, start, responses, keyword, (), ()
        )

    def _encode_new_contexts(self, batch: Batch, contexts: Tensor, inputs: Tensor) -> Tensor:
        """Encode only the contexts that the previous step of sampling did not have."""
        keys, cache = [row.tobytes() for row in contexts.numpy()], self._encoded_contexts
        if new_indices := [index for index, key in enumerate(keys) if key not in cache]:
            new_batch = self._build_batch(contexts[new_indices], inputs[new_indices])
            outputs = self.policy.encode_batch(new_batch)
            for index, output in zip(new_indices, outputs, strict=True):
                cache[keys[index]] = output[: batch.context_length[index]]
        self._encoded_contexts = {key: cache[key] for key in keys}
        return pad_sequence([cache[key] for key in keys], batch_first=True)


def measure_learning_curve(
    train_arguments: Sequence[str],
    core_count: int,
    target: float,
    time_limit: float,
    ppo_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Train until greedy validation reaches `target`, or for `time_limit` seconds in all.

    Returns `curve`: the training seconds and `dialog_success` after each iteration. Start-up and
    validation are not timed. With one core, sampling stays in this process.
    """
    experiment = load_experiment(train_arguments)
    worker_config, dialogs = experiment.config, experiment.splits["validation"].dialogs
    spec, task = worker_config.spec, worker_config.task
    env = ray_dialog.create_gym_env(train_arguments[0], train_arguments[1:])
    model_config = {"spec": spec, "weights": experiment.initial_weights}
    config = (
        PPOConfig()
        .environment("dialog")
        .env_runners(
            num_env_runners=core_count if core_count > 1 else 0,
            num_envs_per_env_runner=_ENVS_PER_RUNNER,
        )
        .rl_module(rl_module_spec=RLModuleSpec(LstmModule, model_config=model_config))
        .training(**PPO_OPTIONS | (ppo_options or {}))
        .debugging(seed=worker_config.settings.seed)
    )
    curve, seconds, success = [], 0.0, 0.0
    with (
        connect_ray(None, core_count),
        TemporaryDirectory() as log_directory,
        override_attribute(trainable, "DEFAULT_STORAGE_PATH", log_directory),
    ):
        register_env("dialog", lambda _: env.create_copy())
        algorithm = config.build_algo()
        torch.set_num_threads(core_count)  # the learner runs while the runners wait
        deadline = perf_counter() + time_limit
        while not curve or (success < target and perf_counter() < deadline):
            start_time = perf_counter()
            algorithm.train()
            seconds += perf_counter() - start_time
            policy = algorithm.get_module().policy.eval()
            runner = DialogRunner(policy, spec, task, environments=worker_config.environments)
            with torch.no_grad():
                success = 100 * fmean(episode.reward for episode in runner.run_dialogs(dialogs))
            curve.append((seconds, success))
        algorithm.stop()
    return {"curve": curve}
