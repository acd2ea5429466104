"""Reading, caching and serializing MultiWOZ."""

import json
import pickle
import shutil

import pytest

from ray_dialog import UserError, inspect_data
from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Belief, Turn
from ray_dialog.tasks import create_serving_task, create_task
from ray_dialog.tasks.multiwoz import corpus
from ray_dialog.tasks.multiwoz.delexicalization import tokenize_text
from ray_dialog.tasks.multiwoz.serialization import TAGGED_SLOTS, parse_state
from tests.multiwoz_files import query_database, write_json

STATE = "[restaurant] [value_food] thai [value_area] north"
EXPECTED_TURNS = [
    (
        "i'd like thai food in the north .",
        Belief(STATE, "[db_1]", ((9, 13, TAGGED_SLOTS.index("food")),)),
        "[restaurant] [recommend] name type pricerange [response] "
        "[value_name] is [value_pricerange] , as [value_type] go .",
    ),
    (
        "book it for 2 , and what's the phone ?",
        Belief(f"{STATE} [value_people] 2", "[db_1]"),
        "[booking] [book] phone reference [response] "
        "you're booked : [value_reference] . ring [value_phone] .",
    ),
    (
        "thanks !",
        Belief(f"{STATE} [value_people] 2", "[db_1]"),
        "[general] [bye] [response] goodbye .",
    ),
]


def create_multiwoz_task(directory, **settings):
    return create_task(DataSettings(task="multiwoz", path=str(directory), **settings))


def read_first_dialog(directory, **settings):
    dialog = create_multiwoz_task(directory, **settings).read_split("train")[0]
    return [(turn.user, turn.belief, turn.response) for turn in dialog.turns]


def edit_dialogs_21(directory, mutate):
    path = directory / "MultiWOZ_2.1/data.json"
    data = json.loads(path.read_text())
    mutate(data)
    write_json(path, data)


def zip_release_21(directory):
    shutil.make_archive(str(directory / "MultiWOZ_2.1"), "zip", directory, "MultiWOZ_2.1")
    shutil.rmtree(directory / "MultiWOZ_2.1")
    return directory / "MultiWOZ_2.1.zip"


@pytest.mark.parametrize("release", ["2.1", "zip", "2.2", "convlab"])
def test_all_releases_yield_the_same_dialogs(multiwoz_directory, release):
    if release == "zip":
        zip_release_21(multiwoz_directory)
    release = release.replace("zip", "2.1")
    assert read_first_dialog(multiwoz_directory, release=release) == EXPECTED_TURNS
    assert [
        dialog.id
        for dialog in create_multiwoz_task(multiwoz_directory, release=release).read_split("test")
    ] == ["sng9", "sng10"]


def test_unannotated_values_are_delexicalized(multiwoz_directory):
    def remove_annotations(data):
        for turn in data["SNG0.json"]["log"]:
            turn.pop("span_info")
            turn.pop("dialog_act", None)

    edit_dialogs_21(multiwoz_directory, remove_annotations)
    assert [response for *_, response in read_first_dialog(multiwoz_directory)][:2] == [
        "[response] [value_name] is cheap , as cafes go .",
        "[response] you're booked : [value_reference] . ring [value_phone] .",
    ]


def test_skipped_items_are_counted_by_reason(multiwoz_directory):
    def corrupt_dialogs(data):
        del data["SNG6.json"]
        data["SNG0.json"]["log"].pop()
        data["SNG1.json"]["log"] = []
        data["SNG2.json"]["log"][1] |= {"text": "It is {cheap}.", "dialog_act": {}}

    edit_dialogs_21(multiwoz_directory, corrupt_dialogs)
    summary = inspect_data(multiwoz_directory)
    assert (summary["dialogs"], summary["turns"]) == (9, 26)
    assert summary["skipped"] == {
        "train": {
            "last user turns that have no response": 1,
            "dialogs without a turn": 1,
            "acts that are missing": 1,
            "annotated values that are not in their response": 2,
            "characters outside English letters and punctuation": 2,
        },
        "validation": {"dialogs that are listed but absent": 1},
        "test": {},
    }


def test_prepared_split_is_cached_until_its_files_change(multiwoz_directory, monkeypatch):
    read_first_dialog(multiwoz_directory)
    monkeypatch.setattr(corpus, "Delexicalizer", lambda *_: pytest.fail("prepared again"))
    assert read_first_dialog(multiwoz_directory) == EXPECTED_TURNS
    monkeypatch.undo()
    edit_dialogs_21(
        multiwoz_directory, lambda data: data["SNG0.json"]["log"][0].update(text="Other words")
    )
    assert read_first_dialog(multiwoz_directory)[0][0] == "other words"


def test_prepared_data_cache_is_invalidated_by_a_code_change(
    multiwoz_directory, monkeypatch, tmp_path
):
    assert {"corpus.py", "delexicalization.py", "normalization.py"} <= {
        path.name for path in corpus._PACKAGE_FILES
    }
    module = tmp_path / "module.py"
    module.write_text("VERSION = 1")
    monkeypatch.setattr(corpus, "_PACKAGE_FILES", [module])
    read_first_dialog(multiwoz_directory)
    monkeypatch.setattr(corpus, "tokenize_text", str.upper)
    assert read_first_dialog(multiwoz_directory) == EXPECTED_TURNS
    module.write_text("VERSION = 2")
    assert read_first_dialog(multiwoz_directory)[2][0] == "THANKS!"


def test_held_out_moves_the_other_validation_dialogs_to_training(multiwoz_directory):
    task = create_multiwoz_task(multiwoz_directory, held_out=1)
    assert [dialog.id for dialog in task.read_split("train")] == [
        f"sng{number}" for number in range(8)
    ]
    assert [dialog.id for dialog in task.read_split("validation")] == ["sng8"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("MultiWOZ_2.1/data.json", r"data\.json is not valid JSON"),
        ("MultiWOZ_2.1.zip", r"MultiWOZ_2\.1\.zip is truncated or corrupt"),
        ("db/train_db.json", r"train_db\.json is not valid JSON"),
    ],
)
def test_error_names_the_truncated_file(multiwoz_directory, file, message):
    path = (
        zip_release_21(multiwoz_directory) if file.endswith(".zip") else multiwoz_directory / file
    )
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=message):
        read_first_dialog(multiwoz_directory)


@pytest.mark.parametrize("file", ["db/hotel_db.json", "MultiWOZ_2.1/testListFile.txt"])
def test_error_names_the_missing_file(multiwoz_directory, file):
    (multiwoz_directory / file).unlink()
    with pytest.raises(UserError, match=file):
        read_first_dialog(multiwoz_directory)


def test_error_names_the_missing_split_and_other_splits_can_be_inspected(multiwoz_directory):
    shutil.rmtree(multiwoz_directory / "MultiWOZ_2.2/train")
    with pytest.raises(UserError, match=r"MultiWOZ_2\.2 has no train dialogs"):
        read_first_dialog(multiwoz_directory, release="2.2")
    assert list(inspect_data(multiwoz_directory, ["data.release=2.2"])["splits"]) == [
        "validation",
        "test",
    ]
    with pytest.raises(UserError, match="Pass the data directory"):
        inspect_data(multiwoz_directory / "MultiWOZ_2.1/data.json")


def test_error_names_the_malformed_dialog(multiwoz_directory):
    edit_dialogs_21(multiwoz_directory, lambda data: data["SNG3.json"]["log"][1].pop("metadata"))
    with pytest.raises(UserError, match=r"dialog sng3 .*: missing key 'metadata'"):
        read_first_dialog(multiwoz_directory)


@pytest.mark.parametrize(
    ("raw", "pretokenized", "expected"),
    [
        (
            "Don't go.Café’s at 9:15!",
            "Do n't go . Cafe 's at 9:15 !",
            "don't go . cafe's at 9:15 !",
        ),
        ("£4.40 [response]", "£ 4.40 [ response ]", "£ 4.40 response"),
    ],
)
def test_raw_and_pretokenized_text_yield_the_same_tokens(raw, pretokenized, expected):
    assert tokenize_text(raw) == tokenize_text(pretokenized) == expected


def test_parse_state_skips_invalid_parts():
    text = "[value_day] x [taxi] [value_leave] 9:15 [bye] y [value_day] [hotel] [value_name] a - b"
    assert parse_state(text) == {"taxi": {"leave": "9:15"}, "hotel": {"name": "a-b"}}


@pytest.mark.parametrize(
    ("states", "symbol"),
    [
        ([""], "[db_none]"),
        (["[taxi] [value_leave] 10:00"], "[db_none]"),
        (["[restaurant] [value_food] polish"], "[db_0]"),
        (["[restaurant] [value_food] thai"], "[db_2]"),
        (["[train] [value_leave] 15:00"], "[db_1]"),
        (["[train] [value_leave] 14:00"], "[db_2]"),
        ([STATE, f"{STATE} [train] [value_leave] 09:00"], "[db_3]"),
    ],
)
def test_match_symbol_counts_rows_in_the_active_domain(multiwoz_directory, states, symbol):
    assert query_database(create_multiwoz_task(multiwoz_directory), states) == symbol


@pytest.mark.parametrize("act_keywords", [True, False])
def test_keywords_are_placeholders_and_optionally_the_act(multiwoz_directory, act_keywords):
    text = "[hotel] [inform] area [response] in the [value_area] area"
    expected = ["[hotel]", "[inform]", "area"] * act_keywords + ["[value_area]"]
    assert (
        list(
            create_multiwoz_task(multiwoz_directory, act_keywords=act_keywords).count_keywords(
                text, None
            )
        )
        == expected
    )


def test_pickled_task_needs_no_files_and_has_no_ground_truth(multiwoz_directory):
    task = create_multiwoz_task(multiwoz_directory)
    task.read_split("test")
    assert b"sng9" not in pickle.dumps(task)
    assert b"sng9" in pickle.dumps(task.create_evaluator(["test"]))
    shutil.rmtree(multiwoz_directory)
    assert b"sng9" not in pickle.dumps(task)
    assert query_database(pickle.loads(pickle.dumps(task)), [STATE]) == "[db_1]"


def test_serving_task_is_restored_from_model_assets_alone(multiwoz_directory):
    assets = json.loads(json.dumps(create_multiwoz_task(multiwoz_directory).get_model_assets()))
    shutil.rmtree(multiwoz_directory)
    task = create_serving_task(tracks_state=True, lossless_text=False, read_asset=assets.get)
    assert list(assets) == ["database.json"]
    assert query_database(task, [STATE]) == "[db_1]"
    response = "[restaurant] [inform] name [response] try [value_name] , [value_reference] ."
    turn = Turn((), "", response, belief=Belief(STATE, "[db_1]"))
    assert task.lexicalize_response([turn]) == "try amber fig, [value_reference]."


@pytest.mark.slow
def test_real_convlab_and_2_1_files_agree(real_data):
    release_21, convlab = (
        create_multiwoz_task(real_data / "multiwoz", release=name) for name in ("2.1", "convlab")
    )
    assert len(release_21.read_split("validation")) == 999
    assert release_21.read_split("validation") == convlab.read_split("validation")


def test_native_2_2_dialogs_yield_their_states(real_data, multiwoz_directory):
    dialogs = json.loads((real_data / "multiwoz/samples/native-2.2-dialogues.json").read_text())
    write_json(multiwoz_directory / "MultiWOZ_2.2/train/dialogues_001.json", dialogs)
    write_json(
        multiwoz_directory / "MultiWOZ_2.2/dialog_acts.json",
        {dialog["dialogue_id"]: {} for dialog in dialogs},
    )
    parsed = create_multiwoz_task(multiwoz_directory, release="2.2").read_split("train")
    assert [len(dialog.turns) for dialog in parsed] == [
        len(dialog["turns"]) // 2 for dialog in dialogs
    ]
    assert (
        parsed[0].turns[1].belief.state == "[restaurant] [value_food] chinese [value_area] centre"
    )
