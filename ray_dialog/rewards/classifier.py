"""A reward model that is a Hugging Face sequence classifier, and runs on each scorer's device."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from ray_dialog.dialogs import Dialog
from ray_dialog.errors import RunError, UserError
from ray_dialog.models.stock_models import StockModel
from ray_dialog.rewards.reward_model import RewardModel
from ray_dialog.storage.tensor_files import compute_arrays_sha256
from ray_dialog.tasks.base import Task

_KEY = "algorithm.reward_model"
_BATCH_TOKENS = 8192


class Classifier(RewardModel):
    """Scores with a single output as it is, and otherwise with the probability of one label."""

    def __init__(self, name: str, label: str | None) -> None:
        self._stock = StockModel(_KEY, name, AutoModelForSequenceClassification)
        self._label_index = _find_label_index(name, self._stock.model.config.id2label, label)
        self.sha256 = compute_arrays_sha256(*self._stock.describe_contents())

    def score_dialogs(
        self, dialogs: Sequence[Dialog], task: Task, device: str, is_episode: bool
    ) -> list[float]:
        """Score each distinct transcript once, in batches of similar length."""
        sequences = [tuple(self._stock.encode_messages(_build_messages(d))) for d in dialogs]
        pending = sorted(dict.fromkeys(sequences), key=len, reverse=True)
        scores: dict[tuple[int, ...], float] = {}
        # A decoder finds a row's last token by this ID, and without one it takes single rows.
        can_pad = self._stock.model.config.get_text_config().pad_token_id is not None
        while pending:
            row_count = max(1, _BATCH_TOKENS // len(pending[0])) if can_pad else 1
            batch, pending = pending[:row_count], pending[row_count:]
            scores |= zip(batch, self._score_batch(batch, device), strict=True)
        for dialog, sequence in zip(dialogs, sequences, strict=True):
            if not math.isfinite(scores[sequence]):
                raise RunError(f"{_KEY} gave the score {scores[sequence]} on dialog {dialog.id}.")
        return [scores[sequence] for sequence in sequences]

    def _score_batch(self, sequences: Sequence[tuple[int, ...]], device: str) -> list[float]:
        """Score `sequences`, of which the first is the longest."""
        model, width = self._stock.model.to(device), len(sequences[0])
        pad_id = model.config.get_text_config().pad_token_id
        ids = [[*sequence, *[pad_id] * (width - len(sequence))] for sequence in sequences]
        mask = [[int(index < len(sequence)) for index in range(width)] for sequence in sequences]
        input_ids, attention_mask = (torch.tensor(rows, device=device) for rows in (ids, mask))
        logits = model(input_ids=input_ids, attention_mask=attention_mask).logits.float()
        if model.config.problem_type == "multi_label_classification":
            logits = logits.sigmoid()
        elif logits.shape[1] > 1 and model.config.problem_type != "regression":
            logits = logits.softmax(1)
        return logits[:, self._label_index].tolist()


def _find_label_index(name: str, labels: dict[int, str], label: str | None) -> int:
    indices = {text: index for index, text in labels.items()}
    if label is None and len(labels) == 1:
        return 0
    if label not in indices:
        raise UserError(
            f"algorithm.reward_label must be one of the labels of {name}, which are "
            f"{', '.join(indices)}; got {label}."
        )
    return indices[label]


def _build_messages(dialog: Dialog) -> list[dict[str, str]]:
    """Return alternating user and assistant messages, which every chat template accepts."""
    messages = []
    for index, turn in enumerate(dialog.turns):
        results = (f"[result] {result.text}" for result in turn.results)
        lines = filter(None, ["" if index else dialog.system, *results, turn.user])
        messages.append({"role": "user", "content": "\n".join(lines)})
        messages.append({"role": "assistant", "content": turn.response})
    return messages
