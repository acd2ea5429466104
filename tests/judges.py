"""Settings and responders for runs whose judge is a local `ChatServer`."""

import json
import zlib
from itertools import count

API_KEY = "sk-test/0123456789abcdef"
RUBRIC = "Reward short answers."


def make_judge_overrides(url):
    return (
        f"algorithm.reward_model={url}",
        "algorithm.judge_model=grader",
        f"algorithm.judge_rubric={RUBRIC}",
    )


def read_transcript(body):
    """Return the JSON object that the request `body` quotes."""
    return json.loads(body["messages"][1]["content"])


def score_by_hash(body):
    """Return a score that depends only on the transcript."""
    return f"Score: {zlib.crc32(body['messages'][1]['content'].encode()) % 11}"


def make_inconsistent_judge():
    """Return a responder that gives a repeated request another score."""
    numbers = count()
    return lambda body: f"Score: {next(numbers) % 1000 / 100}"
