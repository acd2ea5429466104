"""Measure KRLM in bf16 on one device, with random weights of t5-base's shape.

python -m benchmarks.gpu [key=value ...] [--data MULTIWOZ_DIRECTORY] [--peak TFLOP/S]

Needs neither Ray nor a network. Compares the bf16 gradient with fp32's, and measures our
throughput, the textbook trainer's, and our fraction of peak FLOP/s. Each figure goes to stderr as
soon as it is measured, and all go to stdout as JSON at the end.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, strftime
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from benchmarks.baselines.stock import DEVICE
from benchmarks.experiments import load_experiment
from benchmarks.rates import DATA_DIRECTORY, Measurement, measure_training
from benchmarks.workloads import (
    LOCAL_ALL_CORES,
    ONE_TOKEN_RESPONSES,
    PAPER_MODEL,
    create_warm_start,
    measure_textbook_krlm,
)
from ray_dialog.config import load_settings
from ray_dialog.encoding.vocabulary import iter_texts
from ray_dialog.tasks import create_task
from ray_dialog.training.step_rollouts import get_step_rows
from ray_dialog.workers.allocator import tune_allocator
from ray_dialog.workers.learner import Learner
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer

T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "vocab_size": 32128}
TARGET_RATIO = 10
MIN_GRADIENT_COSINE = 0.98
LARGE_BATCH_FACTOR = 8


def log_figure(name: str, value: float | str) -> None:
    """Print a figure to stderr, so that it survives a later failure or timeout."""
    text = value if isinstance(value, str) else f"{value:.6g}"
    print(strftime("%X"), f"{name}: {text}", file=sys.stderr, flush=True)


def save_random_t5(train_arguments: Sequence[str], shape: dict[str, int], directory: Path) -> None:
    """Save a random T5, with a tokenizer trained on the dialogs and padded to `vocab_size`."""
    data_settings = load_settings(train_arguments[0], train_arguments[1:]).data
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=shape["vocab_size"],
        special_tokens=["<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    dialogs = create_task(data_settings).read_split("train")
    tokenizer.train_from_iterator(iter_texts(dialogs), trainer)
    definition = json.loads(tokenizer.to_str())
    token_ids = definition["model"]["vocab"]
    token_ids |= {f"unused{index}": index for index in range(len(token_ids), shape["vocab_size"])}
    padded_tokenizer = Tokenizer.from_str(json.dumps(definition))
    PreTrainedTokenizerFast(
        tokenizer_object=padded_tokenizer, pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(directory)
    torch.manual_seed(0)
    config = T5Config(decoder_start_token_id=0, **shape)
    T5ForConditionalGeneration(config).save_pretrained(directory)


def run_first_batch(train_arguments: Sequence[str]) -> tuple[torch.Tensor, float]:
    """Return the first batch's supervised gradient, and its FLOPs per turn for a KRLM cycle."""
    tune_allocator()
    experiment = load_experiment([*train_arguments, "model.dropout=0"])
    learner, sampler, scorer = (cls(experiment.config, 1) for cls in (Learner, Sampler, Scorer))
    learner.start_stage(experiment.initial_weights, None)
    phi = learner.create_snapshot()
    learner.start_stage(experiment.initial_weights, phi)
    step = experiment.steps[0]
    rows = get_step_rows(experiment, step)
    with FlopCounterMode(display=False) as counter:
        learner.compute_supervised_gradients(rows, 0)
        gradients = [p.grad.flatten() for p in learner.policy.parameters() if p.grad is not None]
        rollout = scorer.score_rollout(phi, sampler.sample_rollout(phi, rows, 0))
        learner.compute_rl_gradients(rollout, 0)
    return torch.cat(gradients).cpu().double(), counter.get_total_flops() / step.turn_count


def measure_peak_flops() -> float:
    """Return the FLOP/s of the fastest of 10 large bf16 matrix products."""
    size, best_rate = 8192 if DEVICE == "cuda" else 512, 0.0
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    for _ in range(10):
        start_time = perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        best_rate = max(best_rate, 2 * size**3 / (perf_counter() - start_time))
    return best_rate


def compare_precisions(train_arguments: Sequence[str]) -> tuple[float, float]:
    """Return the cosine between the bf16 and fp32 gradients, and the FLOPs per turn."""
    bf16_gradient, flops_per_turn = run_first_batch(train_arguments)
    log_figure("flops_per_turn", flops_per_turn)
    fp32_gradient, _ = run_first_batch([*train_arguments, "cluster.precision=fp32"])
    cosine = torch.cosine_similarity(bf16_gradient, fp32_gradient, 0).item()
    log_figure("gradient_cosine", cosine)
    torch.cuda.empty_cache()  # the training subprocesses need the memory
    return cosine, flops_per_turn


def run_benchmark(
    data_directory: Path, overrides: Sequence[str], shape: dict[str, int], peak_flops: float | None
) -> dict[str, Any]:
    """Measure all figures. `peak_flops` is measured too if it is None."""
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    log_figure("device", device)
    peak_flops = peak_flops or measure_peak_flops()
    log_figure("peak_flops_per_second", peak_flops)
    rates: dict[str, float] = {}

    def record_rate(name: str, measurement: Measurement) -> None:
        rates[name] = measurement["turns_per_second"]
        log_figure(f"turns_per_second.{name}", rates[name])

    with TemporaryDirectory() as work_directory:
        model_directory = Path(work_directory, "random-t5")
        arguments = ["multiwoz-krlm", f"data.path={data_directory}", "data.held_out=2"]
        arguments += ["data.max_dialogs=600", "train.test=false", "train.epochs=1"]
        arguments += ["cluster.precision=bf16", ONE_TOKEN_RESPONSES, *LOCAL_ALL_CORES]
        arguments += [f"model.name={model_directory}", *overrides]
        save_random_t5(arguments, shape, model_directory)
        warm_start = create_warm_start(Path(work_directory, "warm-start"), arguments, 600, 60)
        paper_model = [*arguments, *PAPER_MODEL]  # the textbook's time is independent of weights
        cosine, flops_per_turn = compare_precisions(warm_start)

        measured = measure_training(warm_start)
        record_rate("ours", measured)
        turns_per_batch = measured["turns_per_batch"]
        log_figure("turns_per_batch", turns_per_batch)
        flops_per_second = rates["ours"] * flops_per_turn
        log_figure("flops_per_second", flops_per_second)
        log_figure("share_of_peak", flops_per_second / peak_flops)

        record_rate("textbook", measure_textbook_krlm(paper_model, batch_size=4, batch_count=20))
        ratio = rates["ours"] / rates["textbook"]
        log_figure("ratio", ratio)

        batch_tokens = load_settings(arguments[0], arguments[1:]).train.batch_tokens
        large_batch = f"train.batch_tokens={LARGE_BATCH_FACTOR * batch_tokens}"
        record_rate("ours_at_a_larger_batch", measure_training([*warm_start, large_batch]))
        equal_batch = measure_textbook_krlm(paper_model, round(turns_per_batch), batch_count=8)
        record_rate("textbook_at_our_batch", equal_batch)
    return {
        "device": device,
        "gradient_cosine": cosine,
        "turns_per_second": dict(sorted(rates.items())),
        "turns_per_batch": turns_per_batch,
        "ratio": ratio,
        "target": TARGET_RATIO,
        "flops_per_second": flops_per_second,
        "share_of_peak": flops_per_second / peak_flops,
    }


def main() -> None:
    """Print the figures as JSON, and exit with 1 if the bf16 gradient is inaccurate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as train.batch_tokens=16384")
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY / "multiwoz")
    parser.add_argument("--peak", type=float, help="default: that of a large matrix product")
    parser.add_argument("--shape", type=json.loads, default=T5_BASE, help="T5Config as JSON")
    options = parser.parse_args()
    peak_flops = options.peak * 1e12 if options.peak else None
    result = run_benchmark(options.data, options.overrides, options.shape, peak_flops)
    print(json.dumps(result, indent=2))
    cosine = result["gradient_cosine"]
    if not cosine >= MIN_GRADIENT_COSINE:  # also true for NaN
        parser.exit(1, f"gradient_cosine is {cosine}; expected at least {MIN_GRADIENT_COSINE}.\n")


if __name__ == "__main__":
    main()
