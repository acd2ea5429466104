"""`train.select_by=model_reward`: the reward model's mean score on the validation split."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean

from ray_dialog.algorithms.base import Algorithm
from ray_dialog.config import Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.dialogs import Dialog
from ray_dialog.distributed.executor import Executor
from ray_dialog.distributed.prefetch import prefetch_items
from ray_dialog.environments.factory import EnvironmentFactory
from ray_dialog.errors import UserError
from ray_dialog.rewards.reward_model import build_response_context
from ray_dialog.tasks.base import Corpus
from ray_dialog.tasks.call_outcome import count_target_calls
from ray_dialog.tasks.episode_metrics import SUCCESS_METRIC
from ray_dialog.workers.base import WorkerConfig
from ray_dialog.workers.scorer import Scorer

_DIALOGS_PER_CALL = 256
_logger = logging.getLogger(__name__)


def choose_selection_metric(
    settings: Settings,
    algorithm: Algorithm,
    environments: EnvironmentFactory | None,
    corpus: Corpus,
) -> str | None:
    """Return `train.select_by`, by default `model_reward` if no logged call defines a success.

    Raises UserError if episodes have no reward at all.
    """
    metric, rewards = settings.train.select_by, settings.algorithm
    if metric == MODEL_REWARD_METRIC and not (rewards.reward_model and algorithm.has_rl_phase):
        raise UserError(f"train.select_by={metric} needs algorithm.reward_model and an RL phase.")
    scores_calls = algorithm.samples_episodes and environments and environments.scores_logged_calls
    if not scores_calls or any(count_target_calls(dialog.turns) for dialog in corpus["train"]):
        return metric
    if not (rewards.reward_model or rewards.reward_function or rewards.episode_reward):
        raise UserError(
            f"algorithm.name={rewards.name} rewards making the logged calls, but no training "
            "dialog has a call. Use the chat preset, or set algorithm.reward_model."
        )
    if metric is None and rewards.reward_model:
        return MODEL_REWARD_METRIC
    if metric in (None, SUCCESS_METRIC):
        _logger.warning("No training dialog has a call, so %s can't rank models.", SUCCESS_METRIC)
    return metric


def compute_model_reward(
    executor: Executor,
    config: WorkerConfig,
    gold: Sequence[Dialog],
    generated: Sequence[Dialog],
    is_episode: bool,
) -> float:
    """Return the mean reward of the `generated` episodes, or of their responses after `gold`'s."""
    dialogs = iter(generated) if is_episode else _iter_response_contexts(gold, generated)
    chunks = iter(lambda: list(islice(dialogs, _DIALOGS_PER_CALL)), [])
    refs = (executor.submit_call(Scorer, Scorer.score_dialogs, c, is_episode) for c in chunks)
    results = map(executor.get_result, prefetch_items(refs, config.settings.cluster.scorers))
    return fmean(reward for rewards in results for reward in rewards)


def _iter_response_contexts(
    gold: Sequence[Dialog], generated: Sequence[Dialog]
) -> Iterator[Dialog]:
    for gold_dialog, dialog in zip(gold, generated, strict=True):
        for index, turn in enumerate(dialog.turns):
            if turn.is_target:
                yield build_response_context(gold_dialog, index, turn.response)
