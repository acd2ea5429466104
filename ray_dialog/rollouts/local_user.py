"""A simulated user that is a Hugging Face chat model, and runs on each sampler's device."""

from threading import Lock

import torch
from transformers import AutoModelForCausalLM

from ray_dialog.config import Settings
from ray_dialog.endpoints.replies import ReplyLog
from ray_dialog.environments.simulator import SYSTEM_PROMPT, SimulatedUser
from ray_dialog.errors import RunError, UserError
from ray_dialog.models.generation import sample_tokens
from ray_dialog.models.stock_models import StockModel
from ray_dialog.storage.tensor_files import compute_arrays_sha256

MAX_REPLY_TOKENS = 128
_KEY = "environment.simulator"
_GENERATION_LOCK = Lock()


class LocalUser(SimulatedUser):
    """Generates one reply at a time, since the members of a batch would depend on thread timing."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._stock = StockModel(_KEY, name, AutoModelForCausalLM)
        if not self._stock.tokenizer.chat_template:
            raise UserError(f"{_KEY}: {name} has no chat template. Use an instruction-tuned model.")
        self._temperature = settings.environment.simulator_temperature
        self.max_wait_seconds = settings.cluster.call_timeout
        weights, description = self._stock.describe_contents()
        self.sha256 = compute_arrays_sha256(weights, SYSTEM_PROMPT + description)

    def move_to_device(self, device: str) -> None:
        self._stock.model.to(device)

    def generate_reply(self, messages: list[dict[str, str]], seed: int, log: ReplyLog) -> str:
        """Return at most `MAX_REPLY_TOKENS`. `log` only saves generating an equal reply again."""
        # Some templates have no system role.
        prompt = [{"role": "user", "content": "\n\n".join(m["content"] for m in messages)}]
        with _GENERATION_LOCK:
            return log.fetch_reply([prompt, seed], lambda: self._generate_text(prompt, seed))

    def _generate_text(self, prompt: list[dict[str, str]], seed: int) -> str:
        stock, generator = self._stock, torch.Generator().manual_seed(seed)
        ids = stock.encode_messages(prompt, add_generation_prompt=True)
        if len(ids) + MAX_REPLY_TOKENS > stock.max_tokens:
            raise RunError(f"{_KEY}: a prompt exceeds the model's {stock.max_tokens} tokens.")

        def sample_next_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Sample with `generator`: `generate` would use the one that all threads share."""
            token = sample_tokens((logits / self._temperature).softmax(-1), 1, generator, 1.0)
            return torch.zeros_like(logits).scatter(1, token, 1.0)

        input_ids = torch.tensor([ids], device=stock.model.device)
        output = stock.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=MAX_REPLY_TOKENS,
            do_sample=False,
            num_beams=1,
            logits_processor=[sample_next_token] if self._temperature else None,
            pad_token_id=stock.tokenizer.eos_token_id,
        )
        return stock.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
