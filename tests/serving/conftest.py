"""The fitted runs that the tests of `respond` and of the server share."""

import pytest

from tests.chats import make_chat_overrides, write_chats
from tests.helpers import train_tiny

OVERRIDES_BY_KIND = {
    "lstm": ["algorithm.name=mixed_pg", "algorithm.start=phi", "model.units=48"],
    "t5": ["algorithm.name=krlm"],
    "llama": ["algorithm.name=mixed_pg", "algorithm.start=phi"],
    "gpt2": ["algorithm.name=krlm", "model.lora_rank=16"],
}


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory, backbone):
    """Return a function from a model kind to a cached run that has fitted the transcripts."""
    root = tmp_path_factory.mktemp("chats")
    overrides = [*make_chat_overrides(write_chats(root / "chats.jsonl")), "model.dropout=0"]
    overrides += ["train.phi_epochs=30", "train.validate_every=30", "train.phi_lr=0.02"]
    overrides += ["train.epochs=1", "train.test=false"]

    def get_run(kind):
        if not (root / kind).exists():
            model = f"model.name={backbone(kind)}"
            train_tiny(root / kind, model, *overrides, *OVERRIDES_BY_KIND[kind])
        return root / kind

    return get_run
