"""Library baselines, configured for speed: `Seq2SeqTrainer`, TRL's `GRPOTrainer` and `generate`.

All use our allocator settings, which a user can also get from glibc's environment variables.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from transformers import AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback

from benchmarks.baselines.stock import (
    DEVICE,
    IGNORE_INDEX,
    build_encoder_inputs,
    build_stock_models,
    create_autocast,
    load_turn_experiment,
    pad_sequences,
    select_quantiles,
)
from ray_dialog.dialogs import Belief, Dialog, Turn
from ray_dialog.encoding.packing import encode_last_turns
from ray_dialog.rewards.bleu import PrefixBleu
from ray_dialog.training.experiment import Experiment
from ray_dialog.workers.allocator import tune_allocator


def measure_seq2seq_trainer(
    train_arguments: Sequence[str], batch_size: int, batch_count: int
) -> dict[str, float]:
    """Time `Seq2SeqTrainer` on pretokenized turns, in batches of similar length."""
    tune_allocator()
    experiment = load_turn_experiment(train_arguments)
    rows = sorted(experiment.splits["train"].rows, key=lambda row: row.length)
    batch_starts = range(0, len(rows) - batch_size + 1, batch_size)
    examples = [
        {"input_ids": row.context[0].tolist(), "labels": row.targets[0].tokens}
        for start in _select_with_warmup(batch_starts, batch_count)
        for row in rows[start : start + batch_size]
    ]

    def collate_examples(batch: list[Any]) -> dict[str, Any]:
        inputs = build_encoder_inputs([example["input_ids"] for example in batch])
        labels = pad_sequences([example["labels"] for example in batch], IGNORE_INDEX)
        return inputs | {"labels": labels}

    with TemporaryDirectory() as output_directory:
        arguments = Seq2SeqTrainingArguments(
            train_sampling_strategy="sequential",
            dataloader_pin_memory=False,
            **_build_trainer_options(experiment, output_directory, batch_size),
        )
        model = build_stock_models(experiment)[0]
        trainer = Seq2SeqTrainer(model, arguments, collate_examples, examples)
        return _time_trainer(trainer, turns_per_step=batch_size)


def measure_grpo_trainer(train_arguments: Sequence[str], turn_count: int) -> dict[str, float]:
    """Time `GRPOTrainer` with our model and sample count, a BLEU reward and no reference model.

    Each step has the samples of one turn, so no prompt is padded.
    """
    tune_allocator()
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    experiment = load_turn_experiment(train_arguments)
    settings = experiment.config.settings
    model_directory, sample_count = f"{settings.model.init_from}/model", settings.algorithm.samples
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    rows = sorted(experiment.splits["train"].rows, key=lambda row: row.length)
    examples = [
        {"prompt": tokenizer.decode([*row.context[0], target.start]), "gold": target.tokens}
        for row in _select_with_warmup(rows, turn_count)
        for target in row.targets
    ]

    def compute_bleu(
        completion_ids: list[list[int]], gold: list[list[int]], **_: Any
    ) -> list[float]:
        pairs = zip(gold, completion_ids, strict=True)
        return [PrefixBleu(reference)(completion)[-1] for reference, completion in pairs]

    with TemporaryDirectory() as output_directory:
        arguments = GRPOConfig(
            num_generations=sample_count,
            max_completion_length=experiment.config.spec.response_limit,
            beta=0.0,
            disable_dropout=True,
            shuffle_dataset=False,
            **_build_trainer_options(experiment, output_directory, sample_count),
        )
        trainer = GRPOTrainer(model_directory, compute_bleu, arguments, Dataset.from_list(examples))
        return _time_trainer(trainer, turns_per_step=1)


def measure_generate(train_arguments: Sequence[str], batch_size: int) -> dict[str, float]:
    """Time `generate` on the MultiWOZ validation split, end to end."""
    tune_allocator()
    experiment = load_turn_experiment(train_arguments)
    runner = StockDialogRunner(experiment)
    start_time = perf_counter()
    dialogs = runner.run_dialogs(experiment.splits["validation"].dialogs, batch_size)
    seconds = perf_counter() - start_time
    return {"turns_per_second": sum(len(dialog.turns) for dialog in dialogs) / seconds}


class StockDialogRunner:
    """End-to-end MultiWOZ generation with `generate`. Both decoders share each encoder pass."""

    def __init__(self, experiment: Experiment) -> None:
        self.spec, self.task = experiment.config.spec, experiment.config.task
        self.autocast = create_autocast(experiment)
        self.state_model, self.response_model = (m.eval() for m in build_stock_models(experiment))

    @torch.inference_mode()
    def run_dialogs(self, gold_dialogs: Sequence[Dialog], batch_size: int) -> list[Dialog]:
        """Generate all dialogs turn by turn, in batches of similar context length."""
        generated = {dialog.id: Dialog(dialog.id, ()) for dialog in gold_dialogs}
        for turn_index in range(max(len(dialog.turns) for dialog in gold_dialogs)):
            pending = [
                Dialog(d.id, (*generated[d.id].turns, Turn((), d.turns[turn_index].user, "")))
                for d in gold_dialogs
                if turn_index < len(d.turns)
            ]
            rows = encode_last_turns(pending, self.task, self.spec.vocabulary, self.spec.settings)
            order = sorted(range(len(rows)), key=lambda index: rows[index].length)
            for start in range(0, len(order), batch_size):
                indices = order[start : start + batch_size]
                with self.autocast:
                    completed = self._complete_last_turns(
                        [pending[i] for i in indices], [rows[i].context[0] for i in indices]
                    )
                generated |= {dialog.id: dialog for dialog in completed}
        return list(generated.values())

    def _complete_last_turns(self, dialogs: list[Dialog], contexts: list[Any]) -> list[Dialog]:
        vocabulary, inputs = self.spec.vocabulary, build_encoder_inputs(contexts)
        encoded = {
            "encoder_outputs": self.state_model.encoder(**inputs),
            "attention_mask": inputs["attention_mask"],
        }
        state_start_ids = [vocabulary.start_id] * len(dialogs)
        states = self._generate_texts(self.state_model, state_start_ids, encoded)
        histories = (
            [*(turn.belief.state for turn in dialog.turns[:-1]), state]
            for dialog, state in zip(dialogs, states, strict=True)
        )
        task = self.task
        match_symbols = [task.query_database(reduce(task.append_state, h, None)) for h in histories]
        response_start_ids = [symbol.ids[0] for symbol in vocabulary.encode(match_symbols)]
        responses = self._generate_texts(self.response_model, response_start_ids, encoded)
        completed = []
        beliefs = map(Belief, states, match_symbols)
        for dialog, response, belief in zip(dialogs, responses, beliefs, strict=True):
            last_turn = replace(dialog.turns[-1], response=response, belief=belief)
            completed.append(replace(dialog, turns=(*dialog.turns[:-1], last_turn)))
        return completed

    def _generate_texts(
        self, model: Any, start_ids: list[int], encoded: dict[str, Any]
    ) -> list[str]:
        vocabulary = self.spec.vocabulary
        sequences = model.generate(
            decoder_start_token_id=torch.tensor(start_ids, device=DEVICE),
            max_new_tokens=self.spec.response_limit,
            eos_token_id=vocabulary.end_id,
            pad_token_id=vocabulary.end_id,
            **encoded,
        )
        return [vocabulary.decode(token_ids[1:]) for token_ids in sequences.tolist()]


def _build_trainer_options(
    experiment: Experiment, output_directory: str, batch_size: int
) -> dict[str, Any]:
    return {
        "output_dir": output_directory,
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": 1,
        "optim": "adamw_torch_fused",
        "bf16": experiment.config.settings.cluster.precision == "bf16",
        "use_cpu": DEVICE == "cpu",
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _time_trainer(trainer: Any, turns_per_step: int) -> dict[str, float]:
    """Train, and return the rate after the first step; our rate excludes the first round."""
    end_times: list[float] = []

    class StepTimer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_times.append(perf_counter())

    trainer.add_callback(StepTimer())
    trainer.train()
    turn_count = turns_per_step * (len(end_times) - 1)
    return {"turns_per_second": turn_count / (end_times[-1] - end_times[0])}


def _select_with_warmup(sorted_items: Sequence[Any], count: int) -> list[Any]:
    """Return the largest item, for the untimed first step, then `count` representative items."""
    return [sorted_items[-1], *select_quantiles(sorted_items, count)]
