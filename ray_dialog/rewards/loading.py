"""Load `algorithm.reward_model` on the driver."""

from ray_dialog.config import Settings
from ray_dialog.config.endpoint_urls import is_endpoint_url
from ray_dialog.rewards.reward_model import RewardModel


def load_reward_model(settings: Settings) -> RewardModel | None:
    """Return the judge or the classifier, if there is one. No request is sent. Raises UserError."""
    name = settings.algorithm.reward_model
    if name is None:
        return None
    # Both modules are slow to import.
    if is_endpoint_url(name):
        from ray_dialog.rewards.judge import Judge

        return Judge(name, settings)
    from ray_dialog.rewards.classifier import Classifier

    return Classifier(name, settings.algorithm.reward_label)
