"""The outcome of an episode by the logged dialog's calls, which needs no annotation."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ray_dialog.dialogs import Turn


class CallCounts(NamedTuple):
    """Generated calls, by how they compare with the logged ones."""

    correct_calls: int = 0
    """Equal to a logged call that no earlier call has matched, at any turn."""
    wrong_calls: int = 0
    """To a tool that the log calls, with other arguments."""
    needless_calls: int = 0
    """To a tool that the log doesn't call, or a repetition of a correct call."""

    @property
    def net_count(self) -> int:
        """The correct calls, less the others."""
        return self.correct_calls - self.wrong_calls - self.needless_calls


def count_target_calls(turns: Sequence[Turn]) -> int:
    """Return the number of calls in the target turns."""
    return sum(len(turn.calls) for turn in turns if turn.is_target)


def classify_calls(logged: Sequence[Turn], generated: Sequence[Turn]) -> list[CallCounts]:
    """Return the counts of each target turn of `generated`."""
    unmatched = Counter(call for turn in logged if turn.is_target for call in turn.calls)
    tool_names, counts_by_turn = {call.name for call in unmatched}, []
    for turn in generated:
        if turn.is_target:
            counts = Counter[str]()
            for call in turn.calls:
                if unmatched[call]:
                    unmatched[call] -= 1
                    counts["correct_calls"] += 1
                elif call in unmatched or call.name not in tool_names:
                    counts["needless_calls"] += 1
                else:
                    counts["wrong_calls"] += 1
            counts_by_turn.append(CallCounts(**counts))
    return counts_by_turn


def compute_call_outcome(logged: Sequence[Turn], generated: Sequence[Turn]) -> float:
    """Return (correct − wrong − needless calls) / logged calls, and at least 0.

    If the log has no call, the outcome is 1 for making none.
    """
    net_count = sum(counts.net_count for counts in classify_calls(logged, generated))
    logged_count = count_target_calls(logged)
    return max(0, net_count) / logged_count if logged_count else float(net_count == 0)
