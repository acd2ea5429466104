"""The settings schema, with ranges and defaults. Field docstrings become docs/settings.md."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ray_dialog.config.data_schema import DataSettings
from ray_dialog.config.endpoint_urls import ModelOrUrl, is_endpoint_url
from ray_dialog.config.environment_schema import EnvironmentSettings
from ray_dialog.config.model_schema import ModelSettings
from ray_dialog.config.section import Section
from ray_dialog.config.values import (
    AlgorithmName,
    Count,
    Fraction,
    GpuFraction,
    ImportPath,
    NonEmptyString,
    NonNegativeFloat,
    PathOrUrl,
    PositiveFloat,
    PositiveFraction,
    RewardName,
    Seed,
)

MAX_STEPS = 2_000_000
"""The limit on the steps of a stage, all of which are planned in memory before the first."""
MODEL_REWARD_METRIC = "model_reward"
"""The mean weighted score of `algorithm.reward_model`. It has no per-dialog counts."""


class AlgorithmSettings(Section):
    """The training algorithm and its hyperparameters."""

    name: AlgorithmName = "krlm"
    """`supervised`, `krlm`, `mixed_pg`, `multi_turn_pg`, or a custom `module:Class`. Keys of other
    algorithms are validated, and have no effect."""
    samples: Count = 3
    """k, the number of sampled responses per turn, or of episodes per dialog."""
    start: Literal["phi", "backbone"] | None = None
    """Initial policy without `model.init_from`. Unset: `phi` if φ is used, otherwise `backbone`."""
    phi: PathOrUrl | None = None
    """The run or model directory of φ. Unset: `model.init_from`, or a first stage trains φ."""
    keyword_weight: PositiveFloat = 1.0
    """Loss weight of keyword tokens in supervised steps, except those that train φ."""
    response_weight: PositiveFloat = 5.0
    """MultiWOZ: loss weight of acts and responses. The state's weight is 1."""
    span_weight: NonNegativeFloat = 0.5
    """MultiWOZ: loss weight of tagging slot values in the user's utterance."""
    reward_function: ImportPath | None = None
    """A custom `module:function` whose result is added to each sampled response's reward."""

    reward_model: ModelOrUrl | None = None
    """A [reward model](reward-models.md) for sampled responses or episodes: a sequence classifier's
    Hub name or directory, or the base URL of a judge's OpenAI-compatible endpoint."""
    reward_model_weight: float = 1.0
    """Multiplier of the reward model's score. Negative for a score to minimize."""
    reward_label: NonEmptyString | None = None
    """Classifier: the label whose probability is the score, if it has several outputs."""
    judge_model: NonEmptyString | None = None
    """Judge: the `model` of its requests."""
    judge_rubric: NonEmptyString | None = None
    """Judge: the text of the rubric."""
    judge_temperature: NonNegativeFloat | None = 0.0
    """Judge: the `temperature` of its requests. Unset: the endpoint's default."""

    mu: PositiveFloat = 5.0
    """KRLM: μ, the reward multiplier at keyword positions."""
    kappa: PositiveFraction = 0.5
    """KRLM: κ, the length of a round as a fraction of an epoch."""
    reward: RewardName = "prob"
    """KRLM: the per-token reward. `prob`, `error`, `static`, `bertscore`, `zero`, or a custom
    `module:function`."""
    advantage: Literal["return", "leave_one_out", "local"] = "local"
    """KRLM: the advantage estimator for sampled tokens."""
    objective: Literal["ppo", "pg"] = "ppo"
    """KRLM: PPO (eq. 4) or plain policy gradient (eq. 2)."""
    rl_only: bool = False
    """KRLM: skip supervised steps, and add the gold response to the samples."""
    terminal_scale: NonNegativeFloat = 5.0
    """KRLM: the multiplier of the terminal keyword F1."""
    gamma: Fraction = 0.99
    """KRLM: γ, the discount factor."""
    clip: PositiveFraction = 0.2
    """KRLM and multi-turn PG: ε, PPO's clipping range."""
    temperature: PositiveFloat = 1.1
    """KRLM: softmax temperature of sampling and of the RL loss."""
    top_p: PositiveFraction = 0.9
    """KRLM: probability mass of nucleus sampling."""
    rl_weight: NonNegativeFloat = 0.1
    """KRLM: weight of the policy loss."""
    kl_weight: NonNegativeFloat = 0.05
    """KRLM and multi-turn PG: weight of the per-token KL to φ, if the start is fine-tuned."""

    lambda_a: Fraction = 0.1
    """Mixed PG: λa, the penalty for a missed call."""
    lambda_b: Fraction = 0.1
    """Mixed PG: λb, the penalty for an early call."""
    lambda_c: Fraction = 0.1
    """Mixed PG: λc, the penalty for a late call."""
    lambda_d: Fraction = 0.1
    """Mixed PG: λd, the reward per correct argument of a call at the correct turn."""
    lambda_e: Fraction = 0.3
    """Mixed PG: λe, the mixing weight of the on-policy gradient."""
    importance: Literal["constant", "clipped"] = "constant"
    """Mixed PG: the off-policy importance weight, 1 or a clipped π/φ."""
    importance_clip: PositiveFloat = 2.0
    """Mixed PG: upper bound on importance ratios."""
    sync_every: Count = 1
    """Mixed and multi-turn PG: number of batches sampled from one snapshot."""
    shards: Count = 1
    """Number of separately seeded shards per batch, which samplers can process in parallel."""

    episode_weight: NonNegativeFloat = 20.0
    """Multi-turn PG: weight of the on-policy term. The supervised term's is 1."""
    outcome_weight: NonNegativeFloat = 1.0
    """Multi-turn PG: weight of the environment's outcome, or of MultiWOZ's Inform and Success."""
    bleu_weight: NonNegativeFloat = 0.5
    """Multi-turn PG: weight of each response's sentence BLEU against the logged one."""
    unrequested_penalty: NonNegativeFloat = 0.2
    """Multi-turn PG on MultiWOZ: penalty for each unrequested phone, address or postcode."""
    unbooked_penalty: NonNegativeFloat = 0.6
    """Multi-turn PG on MultiWOZ: penalty for a booking reference where nothing is booked."""
    episode_reward: ImportPath | None = None
    """Multi-turn PG: a custom `module:function` whose result is added to each episode's reward."""

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if not is_endpoint_url(self.reward_model):
            return self
        for name in ("judge_model", "judge_rubric"):
            if getattr(self, name) is None:
                raise ValueError(
                    f"algorithm.reward_model is a URL, so algorithm.{name} must be set"
                )
        if (rubric := self.judge_rubric or "").isascii() and len(rubric.split()) < 2:
            raise ValueError(
                f"algorithm.judge_rubric must be the rubric's text, got {rubric!r}. To pass a "
                'file, use algorithm.judge_rubric="$(cat FILE)"'
            )
        return self


CUSTOM_REWARD_KEYS = "reward", "reward_function", "episode_reward"
"""The keys of `AlgorithmSettings` that may name a user's reward code."""


class TrainSettings(Section):
    """The optimizer, schedule, batch size and validation."""

    epochs: Count = 8
    """Number of passes over the training split. A stage has at most 2,000,000 steps."""
    phi_epochs: Count = 4
    """Supervised epochs that train φ first, if the run needs φ and none is specified."""
    max_steps: Count | None = None
    """Maximum optimizer steps. Stages, rounds and the learning rate schedule shrink to fit."""
    lr: PositiveFraction | None = None
    """Peak learning rate. Unset: 0.002 for the LSTM, otherwise 0.0005; a quarter of that when
    fine-tuning."""
    phi_lr: PositiveFraction | None = None
    """Peak learning rate of the φ stage. Unset: `lr` if it is set, otherwise its full default."""
    warmup: Fraction = 0.2
    """Fraction of a stage over which the learning rate rises to its peak."""
    decay: Literal["linear", "none"] = "linear"
    """Learning rate decay after the warmup."""
    weight_decay: Fraction = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Clip gradients to this norm."""
    batch_tokens: Count = 3072
    """Padded context tokens plus response tokens per batch. A longer row forms a batch of one."""
    min_batches: Count = 8
    """If some training dialogs [have failed](your-data.md#rewards), `batch_tokens` is lowered until
    an epoch has about this many batches."""
    batch_turns: Count | None = None
    """Turns per update, instead of `batch_tokens`. Needs `model.context=turn`."""
    checkpoint_every: Count = 200
    """Steps between checkpoints. Every validation also saves one."""
    validate_every: Count = 1
    """Epochs between validations. The last epoch of each stage is always validated."""
    select_by: NonEmptyString | None = None
    """The validation metric that selects the best model. MultiWOZ: `combined`, `inform`,
    `success`, `bleu` or `joint_state_accuracy`. Other tasks: `accuracy`, `bleu`, `keyword_f1`,
    `api_f1`, `api_exact_match` or `dialog_success`. Unset: `dialog_success` if there is an
    environment, otherwise the first of these. With a reward model, also
    [`model_reward`](reward-models.md#selecting-the-best-model)."""
    select_phi: bool = True
    """If the main stage starts from φ, keep φ as the best model unless a later one beats it."""
    test: bool = True
    """Evaluate the best model on the test split after training. Disable it while tuning."""

    def check_step_count(self, epochs_key: str, steps_per_epoch: int) -> None:
        """Raise ValueError if the stage of `epochs` or `phi_epochs` would exceed `MAX_STEPS`."""
        epochs = getattr(self, epochs_key)
        step_count = epochs * steps_per_epoch
        if min(step_count, self.max_steps or step_count) > MAX_STEPS:
            raise ValueError(
                f"train.{epochs_key}={epochs} takes {step_count:,} steps or more, and the limit is "
                f"{MAX_STEPS:,}. Lower it, set train.max_steps, or use larger batches"
            )

    @model_validator(mode="after")
    def _check_epochs(self) -> Self:
        self.check_step_count("epochs", steps_per_epoch=1)
        return self


class ClusterSettings(Section):
    """Worker counts, hardware resources and fault tolerance."""

    mode: Literal["ray", "local"] = "ray"
    """`local` runs the same workers in one process, with the same result."""
    address: NonEmptyString | None = None
    """Address of a Ray cluster. Unset: a private cluster starts and stops with the run."""
    samplers: Count = 2
    """Number of sampler actors. They also run validation."""
    scorers: Count = 1
    """Number of scorer actors."""
    learners: Count = 1
    """Number of data-parallel learner actors."""
    prefetch: Count = 4
    """Maximum number of batches sampled and scored ahead of the learner."""
    gpus_per_sampler: GpuFraction | None = None
    """From 0 to 1; fractions share a GPU. Unset: a fraction of the available GPUs."""
    gpus_per_scorer: GpuFraction | None = None
    """As above. Scorers fill separate GPUs before they share one with another worker type."""
    gpus_per_learner: GpuFraction | None = None
    """As above. With several learners, it must be 0 or above 0.5."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Precision of matrix products. Weights, optimizer state and log-probabilities stay in fp32."""
    micro_batches: Count = 1
    """Gradient accumulation: number of passes over which a learner splits a batch to save
    memory."""
    recompute: bool = False
    """Gradient checkpointing: recompute activations in the backward pass."""
    lm_threads: Count | None = None
    """Threads per learner in supervised steps. Unset: the core count, at most 16, divided by
    `learners`."""
    rl_threads: Count | None = None
    """Threads per learner in RL steps. Unset: half of the default `lm_threads`."""
    worker_threads: Count | None = None
    """Threads per sampler and scorer. Unset: a quarter of the core count, from 1 to 4."""
    placement_timeout: PositiveFloat = 45.0
    """Seconds to wait for cluster resources at startup. Increase it for an autoscaler."""
    heartbeat_timeout: PositiveFloat = 12.0
    """Seconds without a heartbeat after which an actor is considered hung, and is replaced."""
    call_timeout: PositiveFloat = 3600.0
    """Seconds after which an actor that sends heartbeats but doesn't finish a batch is replaced."""
    recovery_timeout: PositiveFloat = 600.0
    """Seconds to wait for a node with the GPUs that the run requires to continue."""
    max_restarts: Annotated[int, Field(ge=0)] = 5
    """Maximum restarts of one actor per checkpoint interval. One more stops the run."""
    endpoint_concurrency: Count = 16
    """Maximum concurrent requests of one scorer or sampler to an endpoint."""
    endpoint_timeout: PositiveFloat = 120.0
    """Seconds to wait for an endpoint's reply before the request is retried."""
    endpoint_retry_seconds: NonNegativeFloat = 600.0
    """Seconds for which a failed request to an endpoint is retried. Then the run stops."""

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.address and self.mode == "local":
            raise ValueError("cluster.address needs cluster.mode=ray, got local")
        return self

    @model_validator(mode="after")
    def _check_learner_gpus(self) -> Self:
        if self.learners > 1 and 0 < (self.gpus_per_learner or 0) <= 0.5:
            raise ValueError(
                "NCCL can't connect two learners on one GPU, so cluster.gpus_per_learner must be "
                f"0 or above 0.5, got {self.gpus_per_learner}"
            )
        return self


class Settings(Section):
    """All settings of a run. Constraints of a specific task or algorithm are checked there."""

    seed: Seed = 0
    """Seed of the initial weights, data order, sampling and dropout."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    train: TrainSettings = TrainSettings()
    cluster: ClusterSettings = ClusterSettings()

    @model_validator(mode="after")
    def _check_batch_turns(self) -> Self:
        if self.train.batch_turns and self.model.context != "turn":
            raise ValueError(
                f"train.batch_turns needs model.context=turn, got {self.model.context}; "
                "set train.batch_turns=null to batch entire dialogs"
            )
        return self


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one dictionary with dotted keys, each starting with `prefix`."""
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat_values |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat_values[f"{prefix}{key}"] = value
    return flat_values
