"""Apply `data.redact` to the dialogs of a corpus, in the order of their records."""

from collections import Counter
from dataclasses import replace

from ray_dialog.dialogs import Dialog
from ray_dialog.redaction.personal_data import PersonalData
from ray_dialog.tasks.base import compute_fingerprint
from ray_dialog.tasks.chat.conversations import Signature


class Redactor:
    """Seeds each dialog's surrogates with what remains of it without its personal data.

    Dialogs that differ only in such data are numbered, so that they still differ afterwards.
    """

    def __init__(self) -> None:
        self._variant_counts = Counter[int]()
        self._variant_indices: dict[int, int] = {}
        self._id_counts = Counter[str]()

    def redact_dialog(self, personal_data: PersonalData, signature: Signature) -> Dialog:
        """Return the dialog of `personal_data` with surrogates. `signature` is the original's."""
        system_hash, context_hash, turn_hashes = Signature.from_dialog(personal_data.mask_dialog())
        masked_hashes = system_hash, context_hash, *turn_hashes
        masked_hash = compute_fingerprint(repr(masked_hashes))
        original_hash = compute_fingerprint(repr(signature))
        if original_hash not in self._variant_indices:
            self._variant_indices[original_hash] = self._variant_counts[masked_hash]
            self._variant_counts[masked_hash] += 1
        seed = f"{masked_hash} {self._variant_indices[original_hash]}"
        dialog = personal_data.redact_dialog(seed)
        self._id_counts[dialog.id] += 1
        if (id_count := self._id_counts[dialog.id]) > 1:  # two IDs got the same surrogate
            dialog = replace(dialog, id=f"{dialog.id} ({id_count})")
        return replace(dialog, masked_hashes=masked_hashes)
