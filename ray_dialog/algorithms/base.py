"""The interface through which the schedule and the workers run any algorithm."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ray_dialog.config import Settings
from ray_dialog.config.endpoint_urls import is_endpoint_url
from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.environments.factory import EnvironmentFactory
from ray_dialog.errors import UserError
from ray_dialog.models.base import EncoderOutput, Head, Policy
from ray_dialog.models.losses import Loss
from ray_dialog.models.spec import PolicySpec
from ray_dialog.rewards.custom import EpisodeReward, RewardFunction
from ray_dialog.rewards.reward_model import ModelScorer
from ray_dialog.rewards.token_level import PhiOutputs
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.tasks.base import Task

Phase = Literal["lm", "rl"]


class AlgorithmContext(NamedTuple):
    """The task, the model description and any environment of the run."""

    task: Task
    spec: PolicySpec
    environments: EnvironmentFactory | None = None
    reward_model: ModelScorer | None = None
    """In `score_rollout`: `algorithm.reward_model`, if it is set."""


class Algorithm:
    """Declares the structure of a round, and implements its RL phase.

    An instance is created on the driver and pickled to every worker. It must keep no state
    between calls, because any worker may take or repeat any call.
    """

    phases: tuple[Phase, ...] = ("rl",)
    """Of each round, over the same batches: `lm` (cross-entropy), `rl`, or both in that order."""
    samples_episodes = False
    """Whether samplers call `sample_episodes` instead of `sample_rollout`. The RL loss is then
    added to the supervised loss of the step's logged rows."""
    uses_dropout = False
    """Whether the learner has dropout on in the RL phase."""
    scores_with_phi = False
    """Whether `score_rollout` reads φ."""
    prefers_phi_start = False
    """Whether an unset `algorithm.start` means `phi`."""
    uses_kl = False
    """Whether `compute_rl_loss` needs φ's head, and `score_rollout` φ's states."""
    reward_function: RewardFunction | None = None
    """The user's reward for whole responses, which `score_rollout` should add to its own."""
    episode_reward: EpisodeReward | None = None
    """The same for whole episodes, if `samples_episodes`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.algorithm
        self._init_from = settings.model.init_from

    def get_round_length(self, epoch_batches: int) -> int:
        """Return the batches per round, given the batches per epoch."""
        return epoch_batches

    def sample_rollout(
        self, policy: Policy, batch: Batch, generator: torch.Generator, context: AlgorithmContext
    ) -> Rollout:
        """On a sampler: sample from the round's snapshot, with `generator` as the only RNG."""
        raise NotImplementedError

    def sample_episodes(
        self,
        policy: Policy,
        dialogs: Sequence[Dialog],
        generator: torch.Generator,
        context: AlgorithmContext,
    ) -> Rollout:
        """On a sampler: sample whole episodes of `dialogs`, which hold no annotations."""
        raise NotImplementedError

    def score_rollout(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> Rollout:
        """On a scorer: return `rollout` with its advantages and metrics. `batch` has its rows."""
        raise NotImplementedError

    def compute_rl_loss(
        self,
        policy: Policy,
        batch: Batch,
        encoder_output: EncoderOutput,
        rollout: Rollout,
        phi_head: Head | None,
    ) -> Loss:
        """On a learner: return the loss of one micro-batch, as a mean over its target tokens.

        The learner weights it by the micro-batch's size, and adds any auxiliary loss.
        """
        raise NotImplementedError

    def compute_token_rewards(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> tuple[PackedResponses, Tensor]:
        """For reports: return sampled responses, and the reward of each of their tokens, [N]."""
        raise UserError(f"algorithm.name={self.settings.name} has no token rewards.")

    def load_reward_function(self) -> None:
        """Import the user's rewards on the driver, since workers may lack their modules."""
        if self.settings.reward_function and self.has_rl_phase:
            self.reward_function = RewardFunction(self.settings.reward_function)
        if self.settings.episode_reward and self.samples_episodes:
            self.episode_reward = EpisodeReward(self.settings.episode_reward)

    @property
    def has_rl_phase(self) -> bool:
        """Whether the run needs scorers."""
        return "rl" in self.phases

    @property
    def starts_from_phi(self) -> bool:
        """Whether the main stage starts from φ's weights, unless `model.init_from` is set."""
        start = self.settings.start
        return self.prefers_phi_start if start is None else start == "phi"

    @property
    def fine_tunes(self) -> bool:
        """Whether the main stage starts from a model that was trained on dialogs."""
        return self._init_from is not None or self.starts_from_phi

    @property
    def scorers_run_phi(self) -> bool:
        """Whether the scorers need φ's weights."""
        return self.scores_with_phi or self.uses_kl

    @property
    def scorers_run_model(self) -> bool:
        """Whether the scorers run φ or a classifier, and so take a share of the GPUs."""
        name = self.settings.reward_model
        return self.scorers_run_phi or not (name is None or is_endpoint_url(name))

    @property
    def needs_phi(self) -> bool:
        """Whether the run uses φ at all."""
        return self.scorers_run_phi or self.starts_from_phi

    @property
    def phi_path(self) -> str | None:
        """The stored run or model that serves as φ, if there is one."""
        return (self.settings.phi or self._init_from) if self.needs_phi else None

    @property
    def trains_phi(self) -> bool:
        """Whether the run trains φ as its first stage."""
        return self.needs_phi and self.phi_path is None
