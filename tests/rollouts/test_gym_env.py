"""Every environment as a `gymnasium.Env` with token actions."""

import pickle

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import ray_dialog
from benchmarks.chat_server import serve_chat
from ray_dialog.encoding.packing import encode_all_turns
from ray_dialog.rollouts.gym_env import PADDING
from tests.chats import make_chat_overrides, make_records, write_chats, write_jsonl
from tests.helpers import TINY_OVERRIDES, make_multiwoz_overrides


class TurnCounter(ray_dialog.ReplayEnvironment):
    def get_outcome(self):
        return len(self.turns)


def create_env(*overrides, **options):
    return ray_dialog.create_gym_env("demo", [*TINY_OVERRIDES, *overrides], **options)


def replay_gold(env, dialog):
    """Step through the logged states and responses, and return the rewards and the last info."""
    rows = encode_all_turns([dialog], env.task, env.vocabulary, env.policy_spec.settings)
    observation, info = env.reset(seed=0, options={"dialog_index": 0})
    assert info == {"dialog_id": dialog.id}
    rewards = []
    for row in rows:
        for target in row.targets:
            sequences = (env.vocabulary.start_id, target.state), (target.start, target.tokens)
            for start, tokens in sequences:
                for index, token in enumerate(tokens):
                    context, inputs = observation[: env.window], observation[env.window :]
                    expected_context = row.context[0, : target.context_length]
                    assert context[context != PADDING].tolist() == expected_context.tolist()
                    assert inputs[inputs != PADDING].tolist() == [start, *tokens[:index]]
                    observation, reward, is_done, is_truncated, info = env.step(token)
                    rewards.append(reward)
    assert (is_done, is_truncated) == (True, False)
    return rewards, info


def check_random_episode(env):
    """Run gymnasium's checks and a random episode, and return its outcome."""
    check_env(env, skip_render_check=True)
    env.reset(seed=1)
    env.action_space.seed(1)
    is_done = False
    while not is_done:
        observation, _, is_done, _, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
    return info["outcome"]


def test_observations_are_the_training_rows_and_each_logged_call_earns_its_share():
    env = create_env()
    dialog = env.task.read_split("train")[0]
    rewards, info = replay_gold(env, dialog)
    call_count = sum(len(turn.calls) for turn in dialog.turns)
    assert list(filter(None, rewards)) == pytest.approx([1 / call_count] * call_count)
    assert (info, env.dialog.turns) == ({"outcome": 1.0}, dialog.turns)
    assert check_random_episode(env) == 0


@pytest.mark.parametrize("kind", ["lstm", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_chat_calls_get_their_results_and_failed_dialogs_are_left_out(tmp_path, backbone, kind):
    path = write_jsonl(tmp_path / "chats.jsonl", make_records(12))
    env = create_env(*make_chat_overrides(path), f"model.name={backbone(kind)}")
    dialogs = [scenario.dialog for scenario in env.scenarios]
    assert dialogs == [dialog for dialog in env.task.read_split("train") if dialog.reward == 2]
    assert replay_gold(env, dialogs[0])[1] == {"outcome": 1.0}
    assert check_random_episode(env) == 0


def test_multiwoz_takes_a_state_before_each_response_and_scores_the_goal(multiwoz_directory):
    env = create_env(*make_multiwoz_overrides(multiwoz_directory))
    dialog = env.task.read_split("train")[0]
    rewards, _ = replay_gold(env, dialog)
    assert not any(rewards[:-1])
    assert rewards[-1] == env.task.compute_outcome(env.scenarios[0].goal, dialog.turns) > 0
    assert check_random_episode(env) < rewards[-1]


def test_a_custom_outcome_is_the_last_reward():
    env = create_env(f"environment.name={__name__}:TurnCounter")
    dialog = env.task.read_split("train")[0]
    rewards, _ = replay_gold(env, dialog)
    assert (sum(rewards), rewards[-1]) == (len(dialog.turns), len(dialog.turns))
    assert check_random_episode(env) == len(env.dialog.turns)


def test_a_simulated_user_replies_only_if_the_caller_names_its_endpoint(tmp_path):
    path, settings_path = write_chats(tmp_path / "chats.jsonl"), tmp_path / "settings.yaml"
    with serve_chat(lambda _: "More?") as server:
        settings_path.write_text(
            f"data: {{task: chat, path: {path}}}\n"
            f"environment: {{name: simulator, simulator: '{server.url}', simulator_model: user}}"
        )
        with pytest.raises(ray_dialog.UserError, match="Only a file names environment"):
            ray_dialog.create_gym_env(settings_path)
        overrides = [*TINY_OVERRIDES, f"environment.simulator={server.url}"]
        env = ray_dialog.create_gym_env(settings_path, overrides)
        check_random_episode(env)
    assert {turn.user for turn in env.dialog.turns[1:]} == {"More?"}


def test_copies_are_independent_and_picklable_and_misuse_is_an_error():
    env = create_env(split="validation")
    observation, info = env.reset(seed=3)
    assert info["dialog_id"].startswith("validation")
    copy = pickle.loads(pickle.dumps(env.create_copy()))
    with pytest.raises(gymnasium.error.ResetNeeded):
        copy.step(0)
    assert (copy.reset(seed=3)[0] == observation).all()
    with pytest.raises(ValueError, match=r"action must be in \[0, \d+\), got -1"):
        env.step(-1)
