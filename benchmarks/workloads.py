"""The workloads of `benchmarks.run`: what ray-dialog and its baseline run for each row."""

import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.rates import (
    CLI_COMMAND,
    Measurement,
    compute_learning_curve,
    measure_baseline,
    measure_prediction,
    measure_training,
    run_process,
)
from ray_dialog.storage.run_directory import RunDirectory

_CORE_COUNT = min(len(os.sched_getaffinity(0)), 16)
LOCAL_ALL_CORES = (
    "cluster.mode=local",
    f"cluster.rl_threads={_CORE_COUNT}",
    f"cluster.worker_threads={_CORE_COUNT}",
)
"""By default, local mode uses Ray mode's thread counts, which leaves cores idle in RL steps."""
ONE_THREAD = [f"cluster.{kind}_threads=1" for kind in ("lm", "rl", "worker")]
SUPERVISED = "algorithm.name=supervised", "algorithm.start=backbone"
PAPER_MODEL = "model.window=512", "model.response_vocabulary=full"
ONE_TOKEN_RESPONSES = "model.max_response_tokens=1"
"""Shortens the final validation, which is not timed."""
_STARTUP_LIMIT_SECONDS = 0.5
_SUCCESS_TARGET, _PPO_LIMIT_SECONDS = 95.0, 150.0


class Ratio(NamedTuple):
    """Two measurements in `unit`. Their ratio should be at least `target`."""

    name: str
    numerator: float
    denominator: float
    unit: str
    target: float | None


def create_warm_start(
    run_directory: Path, train_arguments: Sequence[str], dialog_count: int, step_count: int
) -> list[str]:
    """Train briefly into `run_directory` unless done, and return arguments that start from it.

    Sample lengths and top-p cutoffs depend on the weights, so untrained ones distort timings.
    """
    if not (run_directory / "result.json").exists():
        size = f"data.max_dialogs={dialog_count}", f"train.max_steps={step_count}"
        overrides = *size, ONE_TOKEN_RESPONSES, *SUPERVISED, "cluster.mode=local"
        run_process(*CLI_COMMAND, "train", *train_arguments, *overrides, "--out", run_directory)
    return [*train_arguments, f"model.init_from={run_directory}"]


def measure_textbook_krlm(
    train_arguments: Sequence[str], batch_size: int, batch_count: int, use_cpu_layers: bool = False
) -> Measurement:
    """Run the textbook KRLM trainer in a subprocess."""
    return measure_baseline(
        "krlm.measure_training",
        train_arguments=train_arguments,
        batch_size=batch_size,
        batch_count=batch_count,
        use_cpu_layers=use_cpu_layers,
    )


def _compare_rates(
    name: str, measured: Measurement, baseline: Measurement, target: float | None = None
) -> Ratio:
    key = "turns_per_second"
    return Ratio(name, measured[key], baseline[key], "turns/s", target)


class Workloads:
    """Each `measure_*` method yields the rows of one `--only` group."""

    def __init__(self, data_directory: Path, work_directory: Path, overrides: Sequence[str]):
        common = ["train.test=false", "train.validate_every=99", *overrides]
        multiwoz_data = f"data.path={data_directory / 'multiwoz'}", "data.held_out=200"
        babi_preset = str(Path(__file__).with_name("babi.yaml"))
        self._multiwoz = ["multiwoz-krlm", *multiwoz_data, *common]
        self._babi = [babi_preset, f"data.path={data_directory / 'babi'}", *common]
        self._sgd = ["chat", "data.task=sgd", f"data.path={data_directory / 'sgd'}", *common]
        self._demo = ["demo-multi-turn", "train.test=false", *overrides]
        self._work_directory = work_directory
        self._has_measured_controls = False

    def measure_krlm(self) -> Iterator[Ratio]:
        """Compare KRLM with the textbook trainer, and Ray mode with local mode."""
        size = "train.epochs=1", "data.max_dialogs=36", "data.held_out=2", ONE_TOKEN_RESPONSES
        preset_model = [*self._get_warm_start("multiwoz", self._multiwoz, 100, 40), *size]
        paper_model = self._get_warm_start(
            "multiwoz-paper", [*self._multiwoz, *PAPER_MODEL], 100, 20
        )
        paper_model += size
        textbook = measure_textbook_krlm(paper_model, batch_size=4, batch_count=3)
        on_ray = measure_training(preset_model)
        yield _compare_rates("KRLM cycle", on_ray, textbook, 6)
        turn_context = "model.context=turn", "train.max_steps=16", "algorithm.kappa=0.2"
        per_turn = measure_training([*paper_model, *turn_context])
        yield _compare_rates("KRLM cycle, context=turn", per_turn, textbook, 2.5)
        local = measure_training([*preset_model, *LOCAL_ALL_CORES])
        yield _compare_rates("Ray over local mode, KRLM", on_ray, local, 0.9)
        peak_gigabytes = textbook["peak_bytes"] / 1e9, local["peak_bytes"] / 1e9
        yield Ratio("Textbook's peak memory over ours", *peak_gigabytes, "GB", 1)

        if self._has_measured_controls:  # controls have no target, so they are not repeated
            return
        self._has_measured_controls = True
        print("Textbook: {lm:.0%} LM, {rollout:.0%} rollout".format(**textbook), file=sys.stderr)
        control = measure_textbook_krlm(paper_model, round(on_ray["turns_per_batch"]), 1)
        yield _compare_rates("KRLM cycle, textbook at our batch", on_ray, control)
        control = measure_textbook_krlm(paper_model, 4, 3, use_cpu_layers=True)
        yield _compare_rates("KRLM cycle, textbook on our kernels", on_ray, control)

    def measure_mixed(self) -> Iterator[Ratio]:
        """Compare mixed PG with the textbook trainer, and Ray mode with local mode."""
        arguments = self._get_warm_start("babi", self._babi, 400, 200)
        arguments += ["data.max_dialogs=120", "train.epochs=1"]
        on_ray = measure_training(arguments)
        local = measure_training([*arguments, *LOCAL_ALL_CORES])
        textbook = measure_baseline(
            "mixed_pg.measure_training",
            train_arguments=[*arguments, "train.max_steps=9", *LOCAL_ALL_CORES],
            batch_size=32,
        )
        yield _compare_rates("Mixed PG", on_ray, textbook, 4)
        yield _compare_rates("Ray over local mode, mixed PG", on_ray, local, 0.9)

    def measure_supervised(self) -> Iterator[Ratio]:
        """Compare supervised training with `Seq2SeqTrainer`."""
        arguments = [*self._sgd, *SUPERVISED, "data.max_dialogs=3", ONE_TOKEN_RESPONSES]
        measured = measure_training([*arguments, "train.epochs=2"])
        baseline = measure_baseline(
            "libraries.measure_seq2seq_trainer",
            train_arguments=arguments,
            batch_size=2,
            batch_count=5,
        )
        yield _compare_rates("Supervised T5, over Seq2SeqTrainer", measured, baseline, 2)

    def measure_prediction(self) -> Iterator[Ratio]:
        """Compare end-to-end MultiWOZ prediction with `generate`."""
        arguments = self._get_warm_start("multiwoz", self._multiwoz, 100, 40)
        arguments += ["data.max_dialogs=32", "model.max_response_tokens=40"]
        measured = measure_prediction(arguments)
        baseline = measure_baseline(
            "libraries.measure_generate", train_arguments=arguments, batch_size=32
        )
        yield _compare_rates("End-to-end prediction, over generate", measured, baseline, 2)

    def measure_sampled(self) -> Iterator[Ratio]:
        """Compare mixed PG on a decoder-only model with TRL's `GRPOTrainer`, if it is installed."""
        if not find_spec("trl"):
            print("Skipped GRPOTrainer: install the `bench` extra.", file=sys.stderr)
            return
        gpt2 = [*self._sgd, "model.name=distilbert/distilgpt2"]
        arguments = self._get_warm_start("gpt2", gpt2, 12, 10)
        arguments += ["algorithm.name=mixed_pg", "data.max_dialogs=1"]
        arguments += ["model.max_response_tokens=48"]
        measured = measure_training([*arguments, "train.epochs=2"])
        baseline = measure_baseline(
            "libraries.measure_grpo_trainer", train_arguments=arguments, turn_count=2
        )
        yield _compare_rates("Sampled RL, over GRPOTrainer", measured, baseline, 2)

    def measure_ppo(self) -> Iterator[Ratio]:
        """Compare the seconds from φ to one `dialog_success` with those of RLlib's PPO."""
        with TemporaryDirectory() as output_directory:
            run_process(*CLI_COMMAND, "train", *self._demo, "--out", output_directory)
            directory = RunDirectory(output_directory)
            records = directory.read_metrics()
            curve = compute_learning_curve(records)
            target = min(_SUCCESS_TARGET, max(success for _, success in curve))
            peer_curve = measure_baseline(
                "rllib_ppo.measure_learning_curve",
                train_arguments=[*self._demo, f"model.init_from={directory.phi}"],
                core_count=_CORE_COUNT,
                target=target,
                time_limit=_PPO_LIMIT_SECONDS,
            )["curve"]
        phi_record = [record for record in records if record["stage"] == "phi"][-1]
        phi_success = phi_record["validation"]["dialog_success"]
        name = f"RLlib's PPO over ours, from {phi_success:.1f} to {target:.1f} dialog_success"
        if (peer_best := max(success for _, success in peer_curve)) < target:
            name += f"; a lower bound, since PPO reached only {peer_best:.1f}"
        seconds = next(seconds for seconds, success in curve if success >= target)
        yield Ratio(name, peer_curve[-1][0], seconds, "s", 1)

    def measure_start(self) -> Iterator[Ratio]:
        """Compare the time of `--help`, and of rejecting an unknown setting, with their limit."""
        bad_setting = "train", "demo", "algorithm.nu=1", "--out", self._work_directory / "unused"
        cases = ("--help", ["--help"], 0), ("a bad setting", bad_setting, 2)
        for name, arguments, exit_code in cases:
            seconds = median(
                run_process(*CLI_COMMAND, *arguments, expected_exit_code=exit_code)["seconds"]
                for _ in range(5)
            )
            yield Ratio(f"Limit over {name}", _STARTUP_LIMIT_SECONDS, seconds, "s", 1)

    def _get_warm_start(
        self, name: str, train_arguments: Sequence[str], dialog_count: int, step_count: int
    ) -> list[str]:
        run_directory = self._work_directory / name
        return create_warm_start(run_directory, train_arguments, dialog_count, step_count)
