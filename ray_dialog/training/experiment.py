"""Everything that a run needs before its first step. Nothing here writes to the run directory."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ray_dialog.algorithms import create_algorithm
from ray_dialog.algorithms.base import Algorithm
from ray_dialog.config import ModelSettings, Settings
from ray_dialog.dialogs import Split
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.encoding.rows import EncodedSplit, Row, get_row_sizes
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.models.context_window import choose_context_window, fit_context_window
from ray_dialog.models.factory import build_policy
from ray_dialog.models.lstm import check_lstm_size
from ray_dialog.models.spec import PolicySpec, Weights
from ray_dialog.models.weights import export_weights
from ray_dialog.rewards.loading import load_reward_model
from ray_dialog.rollouts.environment_loading import load_environment_factory
from ray_dialog.storage.models import SavedModel, load_model
from ray_dialog.storage.paths import resolve_path
from ray_dialog.storage.tensor_files import compute_arrays_sha256
from ray_dialog.tasks.base import Corpus, Task, compute_corpus_sha256
from ray_dialog.tasks.evaluator import TaskEvaluator
from ray_dialog.tasks.reward_scale import compute_labels_sha256
from ray_dialog.training.model_reward import choose_selection_metric
from ray_dialog.training.schedule import Step, plan_steps
from ray_dialog.training.settings import resolve_settings
from ray_dialog.training.task_data import Scenarios, TaskData
from ray_dialog.training.template_inputs import compute_template_sha256, count_skipped_inputs
from ray_dialog.workers.base import WorkerConfig
from ray_dialog.workers.determinism import ThreadCounts, derive_seed, use_deterministic_mode

_LSTM_ARCHITECTURE_KEYS = "embedding", "units", "copying", "heads"

EncodingCache = dict[Hashable, dict[Split, EncodedSplit]]
"""One corpus's encoded splits, for each combination of vocabulary, window and context."""


@dataclass(frozen=True)
class Experiment:
    """The complete, picklable input of a `Trainer`. Only `config` is sent to the workers."""

    config: WorkerConfig
    resolved_settings: Settings
    evaluator: TaskEvaluator
    skip_counts: dict[str, dict[str, int]]
    """What the reader left out of each split, by reason."""
    splits: dict[Split, EncodedSplit]
    steps: list[Step]
    initial_weights: Weights
    """Of the first stage."""
    phi: SavedModel | None
    """φ, if it comes from a stored run."""
    input_hashes: dict[str, str]
    """Of the data and stored models, which a resumed run must match."""
    scenarios: Scenarios | None
    """The training dialogs and their goals by ID, for sampled episodes or a reward model."""

    @property
    def training_algorithm(self) -> Algorithm:
        """`config.algorithm`, which is always set for training."""
        assert self.config.algorithm is not None
        return self.config.algorithm


def prepare_experiment(
    settings: Settings, data: TaskData, encodings: EncodingCache | None = None
) -> Experiment:
    """Build the initial model, encode the corpus and plan the steps.

    Pass the same `encodings` with the same `data` to encode it only once.
    """
    resolved_settings, algorithm = resolve_settings(settings), create_algorithm(settings)
    task, corpus, evaluator = data
    reward_model = load_reward_model(settings) if algorithm.has_rl_phase else None
    has_scenarios = algorithm.samples_episodes or reward_model
    scenarios = Scenarios(task, "train", corpus["train"]) if has_scenarios else None
    environments = load_environment_factory(resolved_settings, task)
    metric = choose_selection_metric(settings, algorithm, environments, corpus)
    settings = settings.model_copy(
        update={"train": settings.train.model_copy(update={"select_by": metric})}
    )
    resolved_settings = resolve_settings(settings)
    start, phi = _load_stored_models(settings.model, algorithm)
    with use_deterministic_mode(1, derive_seed(settings.seed, "initial weights")):
        spec, weights = start[:2] if start else _create_model(settings.model, data, phi)
    spec.check_task(task)
    if phi and _get_compatibility_key(phi.spec) != _get_compatibility_key(spec):
        raise UserError(
            "algorithm.phi: φ must have the same vocabulary and backbone as the policy."
        )
    model = _choose_model_settings(settings.model, task, spec, corpus)
    resolved_settings = resolved_settings.model_copy(update={"model": model})
    spec = _fit_window(spec, model, corpus)
    model = spec.settings

    splits = _encode_corpus(data, spec.vocabulary, model, {} if encodings is None else encodings)
    if empty_split := next((name for name, split in splits.items() if not split.rows), None):
        raise UserError(
            f"No {empty_split} response fits in model.window={model.window_tokens}. Raise it."
        )
    rows = splits["train"].rows
    spec = _limit_responses(spec, rows)

    input_hashes = {"data": compute_corpus_sha256(corpus)}
    # Random initial weights are not hashed, because they may differ between library versions.
    if start or not model.is_lstm:
        input_hashes["starting_model"] = compute_arrays_sha256(spec.frozen_weights | weights)
    if chat_format := spec.vocabulary.chat_format:
        input_hashes["template_or_tools_or_reasoning"] = compute_template_sha256(
            chat_format, corpus
        )
    if task.reward_scale:
        input_hashes["reward_weighting"] = compute_labels_sha256(chain(*corpus.values()))
    if scenarios and scenarios.goals:
        goals = repr(list(scenarios.goals.values()))
        input_hashes["goal_annotation"] = hashlib.sha256(goals.encode()).hexdigest()
    if phi:
        input_hashes["phi_model"] = compute_arrays_sha256(phi.weights)
    if reward_model:
        input_hashes["reward_model"] = reward_model.sha256
    if environments and environments.simulated_user:
        input_hashes["simulated_user"] = environments.simulated_user.sha256
    threads = ThreadCounts.from_settings(settings.cluster)
    return Experiment(
        config=WorkerConfig(settings, spec, task, threads, algorithm, environments, reward_model),
        resolved_settings=resolved_settings,
        evaluator=evaluator,
        skip_counts=count_skipped_inputs(task, spec.vocabulary, corpus.values()),
        splits=splits,
        steps=plan_steps(_fit_batch_tokens(settings, data, rows), rows),
        initial_weights=weights,
        phi=phi,
        input_hashes=input_hashes,
        scenarios=scenarios,
    )


def create_untuned_model(settings: Settings, task: Task, corpus: Corpus) -> SavedModel:
    """Return the pretrained `model.name` at step 0, with its window and limit sized to `corpus`."""
    from ray_dialog.models.pretrained import fetch_backbone  # transformers is slow to import

    dialogs = list(chain.from_iterable(corpus.values()))
    with use_deterministic_mode(1, derive_seed(settings.seed, "initial weights")):
        spec, weights = fetch_backbone(settings.model, task, dialogs)
    spec = _fit_window(spec, _choose_model_settings(settings.model, task, spec, corpus), corpus)
    rows = encode_dialogs(dialogs, task, spec.vocabulary, spec.settings).rows
    return SavedModel(_limit_responses(spec, rows), weights, 0, {})


def _choose_model_settings(
    model: ModelSettings, task: Task, spec: PolicySpec, corpus: Corpus
) -> ModelSettings:
    """Return `model` with the defaults that depend on the corpus and the chat template."""
    model = choose_context_window(model, task, spec.vocabulary, spec.backbone_config, corpus)
    template_date = model.template_date or spec.vocabulary.template_date
    return model.model_copy(update={"template_date": template_date})


def _fit_window(spec: PolicySpec, model: ModelSettings, corpus: Corpus) -> PolicySpec:
    dialogs = chain.from_iterable(corpus.values())
    model = fit_context_window(model, spec.vocabulary, spec.backbone_config, dialogs)
    return replace(spec, settings=model)


def _limit_responses(spec: PolicySpec, rows: Sequence[Row]) -> PolicySpec:
    """Set `response_limit`, by default to 1.25 times the longest target of `rows`."""
    longest_target = int(get_row_sizes(rows).max_target_tokens.max(initial=1))
    capacity = spec.vocabulary.get_max_response_tokens(spec.settings.window_tokens)
    default_limit = min(longest_target + longest_target // 4, capacity)
    return replace(spec, response_limit=spec.settings.max_response_tokens or default_limit)


def _fit_batch_tokens(settings: Settings, data: TaskData, rows: Sequence[Row]) -> Settings:
    """Apply `train.min_batches`: the few rows that rewards leave may fit in a single batch."""
    if not (data.task.reward_scale and any(dialog.is_failed for dialog in data.corpus["train"])):
        return settings
    sizes, train = get_row_sizes(rows), settings.train
    max_tokens = int((sizes.context_tokens + sizes.target_tokens).sum()) // train.min_batches
    train = train.model_copy(update={"batch_tokens": max(1, min(train.batch_tokens, max_tokens))})
    return settings.model_copy(update={"train": train})


def _get_compatibility_key(spec: PolicySpec) -> tuple[object, ...]:
    return spec.vocabulary, spec.backbone, compute_arrays_sha256(spec.frozen_weights)


def _encode_corpus(
    data: TaskData, vocabulary: Vocabulary, model: ModelSettings, cache: EncodingCache
) -> dict[Split, EncodedSplit]:
    key = vocabulary, model.window_tokens, model.max_system_tokens, model.context
    if key not in cache:
        cache[key] = {
            split: encode_dialogs(dialogs, data.task, vocabulary, model, training=split == "train")
            for split, dialogs in data.corpus.items()
        }
    return cache[key]


def _load_stored_models(
    model: ModelSettings, algorithm: Algorithm
) -> tuple[SavedModel | None, SavedModel | None]:
    """Return the model that the run starts from and φ, each only if it is a stored one."""
    start = _load_matching_model("model.init_from", model.init_from, model)
    if algorithm.phi_path == model.init_from:
        return start, start
    phi = _load_matching_model("algorithm.phi", algorithm.phi_path, model)
    return start or (phi if algorithm.starts_from_phi else None), phi


def _load_matching_model(key: str, path: str | None, model: ModelSettings) -> SavedModel | None:
    """Load the model that the setting `key` names, which must have `model`'s architecture."""
    if path is None:
        return None
    try:
        stored = load_model(resolve_path(path))
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    architecture_keys = _LSTM_ARCHITECTURE_KEYS if model.is_lstm else ("response_vocabulary",)
    template_keys = "chat_template", *(["template_date"] if model.template_date else [])
    for name in ("name", "lora_rank", *template_keys, *architecture_keys):
        expected, actual = getattr(stored.spec.settings, name), getattr(model, name)
        if actual != expected:
            raise UserError(
                f"{key}: {path} was trained with model.{name}={expected}, but this run has "
                f"{actual}. Set model.{name}={expected}."
            )
    return stored


def _create_model(
    model: ModelSettings, data: TaskData, phi: SavedModel | None
) -> tuple[PolicySpec, Weights]:
    """Return a randomly initialized LSTM, or a pretrained backbone."""
    task, dialogs = data.task, data.corpus["train"]
    if not model.is_lstm:
        from ray_dialog.models.pretrained import fetch_backbone  # transformers is slow to import

        if phi and not model.template_date:
            model = model.model_copy(update={"template_date": phi.spec.vocabulary.template_date})
        return fetch_backbone(model, task, dialogs)
    if phi:
        vocabulary = phi.spec.vocabulary
    else:
        # A resumed run trains its vocabulary again, so version 1 must get the same one.
        shortens_words = task.settings.reader_version > 1
        vocabulary = Vocabulary.from_dialogs(
            dialogs, task.symbols, task.lossless_text, shortens_words
        )
    check_lstm_size(model, vocabulary.size)
    spec = PolicySpec(model, vocabulary, None, task.tagged_slots)
    return spec, export_weights(build_policy(spec))
