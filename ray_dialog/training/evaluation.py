"""Evaluation of a snapshot on a split, distributed over the samplers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from math import ceil
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from ray_dialog.config import Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.dialogs import Dialog, Reference, Split, Turn
from ray_dialog.distributed.executor import Executor, Method, Ref
from ray_dialog.distributed.launch import start_executor
from ray_dialog.distributed.prefetch import prefetch_items
from ray_dialog.distributed.restart_tracker import RestartTracker
from ray_dialog.encoding.batching import batch_by_tokens
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.encoding.rows import EncodedSplit, Row, get_row_sizes, iter_dialog_ids
from ray_dialog.errors import UserError
from ray_dialog.models.losses import Metrics, TeacherForcedStats
from ray_dialog.rollouts.environment_loading import load_environment_factory
from ray_dialog.storage.models import SavedModel
from ray_dialog.storage.paths import write_text
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.scores import StoredScores
from ray_dialog.tasks.base import Task, compute_corpus_sha256
from ray_dialog.tasks.evaluator import Scores, TaskEvaluator
from ray_dialog.tasks.metric_counts import add_successful_prefix
from ray_dialog.tasks.metrics import describe_metric_code, get_metric_definition
from ray_dialog.training.error_context import annotate_errors
from ray_dialog.training.model_reward import compute_model_reward
from ray_dialog.workers.base import Snapshot, WorkerConfig
from ray_dialog.workers.determinism import ThreadCounts
from ray_dialog.workers.sampler import Sampler

_MIN_GROUP_TURNS, _BATCH_TOKENS_PER_GROUP_TURN = 400, 4


class Evaluation(NamedTuple):
    """The result of one model on one split."""

    split: Split
    split_sha256: str
    protocol: str
    metrics: Metrics
    """The task's metrics, then the teacher-forced ones."""
    scores: Scores
    turn_count: int
    """The number of scored turns."""
    definition: dict[str, Any]
    """What the metrics depend on besides the dialogs, the protocol and the responses."""
    truncation_counts: dict[str, int]

    def to_stored_scores(self, step: int) -> StoredScores:
        """Return the per-dialog scores, labeled with the model's `step`."""
        dialog_scores = self.scores.dialog_scores
        return StoredScores(step, self.protocol, self.split_sha256, dialog_scores, self.definition)

    def write_predictions(
        self, directory: RunDirectory, untuned_name: str | None = None
    ) -> dict[str, Any]:
        """Write the predictions and any task report. Return the report's summary and the paths.

        File names contain the split's hash, and any `untuned_name`, so evaluating other dialogs or
        a baseline never overwrites the run's own files.
        """
        stem = f"{self.split}-{self.protocol}-{self.split_sha256[:8]}"
        if untuned_name:
            stem += f"-untuned-{PurePath(untuned_name).name}"
        file_names = {"predictions": f"{stem}.json"}
        if self.scores.report:
            file_names["report"] = f"{stem}.report.json"
        for field, file_name in file_names.items():
            text = json.dumps(getattr(self.scores, field), indent=1) + "\n"
            write_text(directory.predictions / file_name, text)
        paths = {key: f"{directory.predictions.name}/{name}" for key, name in file_names.items()}
        return self.scores.summary | paths


@dataclass(frozen=True)
class SnapshotEvaluator:
    """Generates on the samplers, and scores on the driver, which alone has the ground truth."""

    executor: Executor
    config: WorkerConfig
    task_evaluator: TaskEvaluator
    snapshot: Ref

    def evaluate_split(self, name: Split, split: EncodedSplit) -> Evaluation:
        """Generate a greedy response for every target of `split`, and score them."""
        turn_count = int(get_row_sizes(split.rows).turn_count.sum())
        if not turn_count:
            raise UserError(f"No {name} response fits in model.window, so none can be scored.")
        is_multi_turn = self.task_evaluator.multi_turn
        predictions, stats, is_successful = self._predict_turns(
            split.rows, generate=not is_multi_turn
        )
        if is_multi_turn:
            generated = self._run_dialogs(split.dialogs)
        else:
            generated = _replace_responses(split.dialogs, predictions)
        episodes = self._run_dialogs(split.dialogs) if self.config.environments else []
        scores = self.task_evaluator.score_dialogs(name, split.dialogs, generated, episodes)
        split_sha256 = compute_corpus_sha256({name: split.dialogs})
        metrics = scores.metrics | stats.compute_metrics()
        failed_count = len(scores.dialog_scores.failed_references)
        if failed_count and is_successful.any():
            successful_stats = TeacherForcedStats(*(values[is_successful] for values in stats))
            metrics |= add_successful_prefix(successful_stats.compute_metrics())
        config, task = self.config, self.config.task
        if config.reward_model and config.settings.train.select_by == MODEL_REWARD_METRIC:
            uses_episodes = bool(
                episodes and config.algorithm and config.algorithm.samples_episodes
            )
            scored = (episodes, True) if uses_episodes else (generated, is_multi_turn)
            reward = compute_model_reward(self.executor, config, split.dialogs, *scored)
            metrics = {MODEL_REWARD_METRIC: reward} | metrics
        definition = get_metric_definition(task.settings) | describe_metric_code(task)
        if failed_count:
            definition["the number of dialogs at or below data.reward_threshold"] = failed_count
        # A response that exceeds the window is not scored, so the count depends on the model.
        definition["the scored turn count"] = turn_count
        if self.config.environments:
            definition |= self.config.environments.metric_definition
        if "references" in scores.summary:
            definition["the source of the references"] = scores.summary["references"]
        return Evaluation(
            split=name,
            split_sha256=split_sha256,
            protocol=task.protocol,
            metrics=metrics,
            scores=scores,
            turn_count=turn_count,
            definition=definition,
            truncation_counts=split.truncation_counts,
        )

    def generate_examples(self, dialogs: Sequence[Dialog]) -> list[dict[str, str]]:
        """Return each turn's gold and generated response, both after the gold history."""
        spec = self.config.spec
        rows = encode_dialogs(dialogs, self.config.task, spec.vocabulary, spec.settings).rows
        predictions = self._predict_turns(rows, generate=True)[0] if rows else []
        return [
            {"dialog": gold.dialog, "user": gold.user, "gold": gold.response, "response": response}
            for gold, response in predictions
        ]

    def _predict_turns(
        self, rows: Sequence[Row], generate: bool
    ) -> tuple[list[tuple[Reference, str]], TeacherForcedStats, torch.Tensor]:
        """Return (reference, response) pairs, empty unless `generate`, and the statistics.

        The third value is the statistics' mask of the tokens of successful dialogs.
        """
        # No activations are kept for a backward pass, so batches can be larger than in training.
        batches = batch_by_tokens(rows, 2 * self.config.settings.train.batch_tokens)
        references: list[Reference] = []
        is_successful: list[bool] = []

        def iter_requests() -> Iterator[tuple[list[Row], Iterable[str]]]:
            for batch in ([rows[index] for index in indices] for indices in batches):
                for target in (target for row in batch for target in row.targets):
                    is_successful.extend([not target.reference.is_failed] * len(target.tokens))
                    if generate:
                        references.append(target.reference)
                yield batch, iter_dialog_ids(batch)

        results = self._map_samplers(Sampler.predict_turns, iter_requests(), generate)
        responses = (response for result in results for response in result.responses)
        stats = map(torch.cat, zip(*(result.stats for result in results), strict=True))
        predictions = list(zip(references, responses, strict=True))
        return predictions, TeacherForcedStats(*stats), torch.tensor(is_successful)

    def _run_dialogs(self, dialogs: Sequence[Dialog]) -> list[Dialog]:
        group_turns = self.config.settings.train.batch_tokens // _BATCH_TOKENS_PER_GROUP_TURN
        masked = list(map(self.task_evaluator.mask_annotations, dialogs))
        groups = group_dialogs(masked, max(_MIN_GROUP_TURNS, group_turns))
        requests = ((group, [dialog.id for dialog in group]) for group in groups)
        results = self._map_samplers(Sampler.run_dialogs, requests)
        generated = {dialog.id: dialog for group in results for dialog in group}
        return [generated[dialog.id] for dialog in dialogs]

    def _map_samplers(
        self, method: Method, requests: Iterable[tuple[Any, Iterable[str]]], *args: Any
    ) -> list[Any]:
        """Call `method` on each (input, dialog ids) request, and return the results in order."""

        def submit_request(inputs: Any, dialog_ids: Iterable[str]) -> tuple[Ref, Iterable[str]]:
            with annotate_errors("Prediction", dialog_ids):
                ref = self.executor.submit_call(Sampler, method, self.snapshot, inputs, *args)
            return ref, dialog_ids

        results, depth = [], 4 * self.config.settings.cluster.samplers
        for ref, dialog_ids in prefetch_items(starmap(submit_request, requests), depth):
            with annotate_errors("Prediction", dialog_ids):
                results.append(self.executor.get_result(ref))
        return results


def _replace_responses(
    dialogs: Sequence[Dialog], predictions: Iterable[tuple[Reference, str]]
) -> list[Dialog]:
    """Return `dialogs` with the predicted responses. A turn without one becomes context only."""
    responses = {(gold.dialog, gold.turn): response for gold, response in predictions}

    def iter_turns(dialog: Dialog) -> Iterator[Turn]:
        for index, turn in enumerate(dialog.turns):
            response = responses.get((dialog.id, index))
            yield replace(turn, response=response or "", is_target=response is not None)

    return [replace(dialog, turns=tuple(iter_turns(dialog))) for dialog in dialogs]


def group_dialogs(dialogs: Sequence[Dialog], max_turns: int) -> list[list[Dialog]]:
    """Group dialogs of similar length, so that those of a group end together.

    Groups have about equal turn counts, of about `max_turns` at most. Their number is even, for the
    default of two samplers.
    """
    total_turns = sum(len(dialog.turns) for dialog in dialogs)
    group_count, assigned_turns = 2 * ceil(total_turns / (2 * max_turns)), 0
    groups: dict[int, list[Dialog]] = {}
    for dialog in sorted(dialogs, key=lambda dialog: -len(dialog.turns)):
        assigned_turns += len(dialog.turns)
        groups.setdefault((assigned_turns - 1) * group_count // total_turns, []).append(dialog)
    return list(groups.values())


def evaluate_model(
    model: SavedModel,
    settings: Settings,
    task: Task,
    task_evaluator: TaskEvaluator,
    name: Split,
    dialogs: Sequence[Dialog],
) -> Evaluation:
    """Start samplers as `settings.cluster` says, and evaluate a stored model on `dialogs`."""
    model.spec.check_task(task)
    threads = ThreadCounts.from_settings(settings.cluster)
    environments = load_environment_factory(settings, task)
    config = WorkerConfig(settings, model.spec, task, threads, environments=environments)
    split = encode_dialogs(dialogs, task, model.spec.vocabulary, model.spec.settings)
    config.check_services()
    with start_executor(config, RestartTracker(settings.cluster.max_restarts)) as executor:
        snapshot = executor.put_value(Snapshot.from_weights(model.weights))
        evaluator = SnapshotEvaluator(executor, config, task_evaluator, snapshot)
        return evaluator.evaluate_split(name, split)
