"""Measure `ray-dialog serve`: its throughput, or with --soak its errors and memory.

python -m benchmarks.serving [--run RUN] [--soak 10000]

Without --run, the untuned `--model` answers open questions. With it, the throughput requests are
turns of the run's validation dialogs.
"""

import argparse
import json
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from random import Random
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any, NamedTuple

import psutil
import requests

import ray_dialog
from benchmarks.rates import CLI_COMMAND
from benchmarks.run import summarize_repeats
from benchmarks.workloads import Ratio
from ray_dialog.config import load_settings
from ray_dialog.encoding.batching import split_evenly
from ray_dialog.storage.models import save_model
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.tasks import create_task
from ray_dialog.tasks.chat.record_formats import format_record

CLIENT_COUNT, MAX_TOKENS = 16, 40
_QUESTIONS = "Write a short email about {}.", "Explain {}."
_TOPICS = (
    *("a late parcel", "a refund", "travel insurance", "a cancelled flight"),
    *("a forgotten password", "a hotel booking", "a credit card fee", "a warranty claim"),
)
_SOAK_SAMPLE_COUNT = 10

Body = dict[str, Any]


class Server(NamedTuple):
    """A running `ray-dialog serve`."""

    url: str
    process: psutil.Process

    def post_request(self, content: Any) -> requests.Response:
        """Send `content`: a body, or the bytes of one."""
        data = json.dumps(content) if isinstance(content, dict) else content
        return requests.post(self.url, data, headers={"Content-Type": "application/json"})


@contextmanager
def start_server(run: Path, log_path: Path) -> Iterator[Server]:
    """Run the command with its default limits, on a free loopback port."""
    command = *CLI_COMMAND, "serve", run, "--port", "0"
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (address := re.search(r"http://\S+/v1", log_path.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log_path.read_text())
                sleep(0.2)
            yield Server(f"{address[0]}/chat/completions", psutil.Process(process.pid))
        finally:
            process.terminate()


def save_untuned_model(name: str, directory: Path) -> Path:
    """Store the pretrained model `name` as a model directory."""
    from ray_dialog.training.experiment import create_untuned_model

    settings = load_settings("chat", {"model.name": name, "data.path": directory})
    dialogs = create_task(load_settings("demo").data).read_split("validation")
    model = create_untuned_model(settings, create_task(settings.data), {"validation": dialogs})
    save_model(directory, model, {})
    return directory


def list_questions() -> list[Body]:
    """Return short requests whose answers are long."""
    texts = (question.format(topic) for question, topic in product(_QUESTIONS, _TOPICS))
    return [{"messages": [{"role": "user", "content": text}]} for text in texts]


def iter_validation_requests(run: Path) -> Iterator[Body]:
    """Yield one turn of each validation dialog: the first of the first, and so on in rotation."""
    task = create_task(RunDirectory(run).read_settings().data)
    for number, dialog in enumerate(task.read_split("validation")):
        record = format_record(dialog, "validation", task)
        messages = record["messages"]
        indices = [
            index for index, message in enumerate(messages) if message["role"] == "assistant"
        ]
        yield {"messages": messages[: indices[number % len(indices)]], "tools": record.get("tools")}


def measure_rate(
    respond: Callable[[Body], tuple[Any, int]], bodies: Sequence[Body], client_count: int
) -> tuple[float, tuple[Any, ...]]:
    """Return generated tokens per second, and the responses. `respond` also returns a length."""
    respond(bodies[0] | {"max_tokens": 2})  # a warm-up
    start_time = perf_counter()
    with ThreadPoolExecutor(client_count) as clients:
        responses, token_counts = zip(*clients.map(respond, bodies), strict=True)
    return sum(token_counts) / (perf_counter() - start_time), responses


def measure_generate_loop(directory: Path, bodies: Sequence[Body]) -> float:
    """Return the tokens per second of stock `generate`, called on one request after another."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(directory)

    def generate_response(body: Body) -> tuple[None, int]:
        prompt = tokenizer.apply_chat_template(
            body["messages"], body.get("tools"), add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=body["max_tokens"], do_sample=False)
        return None, ids.shape[1] - prompt["input_ids"].shape[1]

    return measure_rate(generate_response, bodies, 1)[0]


def measure_throughput(server: Server, export: Path, bodies: Sequence[Body]) -> dict[str, Any]:
    """Compare concurrent clients with one client, and with a `generate` loop on `export`.

    To save time, the loop gets every third request. Concurrent clients send each one twice.
    """

    def request_response(body: Body) -> tuple[Body, int]:
        response = server.post_request(body)
        response.raise_for_status()
        result = response.json()
        return result["usage"] | result["choices"][0], result["usage"]["completion_tokens"]

    single_rate, expected = measure_rate(request_response, bodies, 1)
    rate, actual = measure_rate(request_response, [*bodies, *bodies], CLIENT_COUNT)
    loop_rate, name = measure_generate_loop(export, bodies[::3]), f"{CLIENT_COUNT} clients"
    ratios = [
        Ratio(f"{name}, over one client", rate, single_rate, "tokens/s", 4),
        Ratio(f"{name}, over a generate loop", rate, loop_rate, "tokens/s", 2),
    ]
    return {
        "rows": [summarize_repeats([ratio]) for ratio in ratios],
        "requests": len(actual),
        "equal_to_unbatched": sum(a == b for a, b in zip(actual, expected * 2, strict=True)),
        **{key: mean(r[key] for r in actual) for key in ("prompt_tokens", "completion_tokens")},
    }


def make_soak_request(number: int) -> Any:
    """Return a seeded request: of every 20, 10 are valid, 9 corrupted and 1 large and invalid."""
    random = Random(number)
    words = random.choices([*_TOPICS, "<|im_end|>", "📦", str(number)], k=random.randint(1, 8))
    body = {
        "messages": [{"role": "user", "content": " ".join(words)}],
        "max_tokens": random.randint(1, 4),
        "temperature": random.choice([0, 1]),
        "stream": random.random() < 0.5,
    }
    if number % 2:
        return body
    if number % 20 == 0:
        return body | {"padding": "x" * random.randint(2**19, 2**21)}
    if random.random() < 0.5:
        values = [-1, 1e999, "text", [None], {"a": {}}, [{"role": "tool"}], "\ud800"]
        return body | {random.choice([*body, "tools", "seed"]): random.choice(values)}
    content = bytearray(json.dumps(body).encode())
    content[random.randrange(len(content))] = random.randrange(256)
    return bytes(content)


def run_soak(server: Server, request_count: int) -> dict[str, Any]:
    """Return the count of each status, and the server's memory after each tenth of the requests."""

    def send_request(number: int) -> int:
        response = server.post_request(make_soak_request(number))
        return 500 if 'data: {"error"' in response.text else response.status_code

    statuses, megabytes = Counter[int](), []
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        for part in split_evenly(request_count, _SOAK_SAMPLE_COUNT):
            statuses.update(clients.map(send_request, range(request_count)[part]))
            megabytes.append(round(server.process.memory_info().rss / 1e6))
    return {"statuses": dict(sorted(statuses.items())), "resident_megabytes": megabytes}


def main() -> None:
    """Print the results as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="for throughput, a decoder-only run on chat data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    options = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        run = options.run or save_untuned_model(options.model, directory / "model")
        with start_server(run, directory / "log") as server:
            if options.soak:
                result = run_soak(server, options.soak)
            else:
                bodies = iter_validation_requests(run) if options.run else list_questions()
                ray_dialog.export(run, out=directory / "export")
                bodies = [
                    body | {"max_tokens": MAX_TOKENS} for body in islice(bodies, CLIENT_COUNT)
                ]
                result = measure_throughput(server, directory / "export", bodies)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
