"""A synthetic corpus of a few dialogs and venues, in each of MultiWOZ's file layouts."""

import json
from functools import reduce
from typing import NamedTuple
from zipfile import ZipFile

DATABASE = {
    "restaurant": [
        {"id": "1", "name": "amber fig", "area": "north", "food": "thai", "pricerange": "cheap"},
        {"id": "2", "name": "old spoon", "area": "south", "food": "thai", "pricerange": "?"},
        {"id": "3", "name": "wild kettle", "area": "north", "food": "greek", "pricerange": "cheap"},
    ],
    "hotel": [
        {"id": "1", "name": "rosas bed and breakfast", "parking": "yes", "price": {"one": 5}}
    ],
    "attraction": [{"id": "1", "name": "the arena", "type": "mutliple sports", "location": [0, 0]}],
    "train": [
        {"trainID": f"TR{hour:04}", "leaveAt": f"{hour:02}:00", "arriveBy": f"{hour:02}:50"}
        for hour in range(5, 20)
    ],
}
SPLIT_DIALOG_NUMBERS = {"train": range(6), "validation": range(6, 9), "test": range(9, 11)}
_DIALOG_COUNT = 11
_RESTAURANTS = [("thai", "north", "Amber Fig"), ("greek", "north", "Wild Kettle")]
_SLOT_NAMES_22 = {
    "Phone": "phone",
    "Ref": "ref",
    "Name": "name",
    "Food": "food",
    "Type": "type",
    "Price": "pricerange",
}


class _TurnSpec(NamedTuple):
    user: str
    user_mentions: dict
    state: dict
    act: str
    system: str
    system_mentions: dict
    booked: bool


def _build_turn_specs(number):
    food, area, name = _RESTAURANTS[number % 2]
    search_state = {"food": food, "area": area}
    booking_state = search_state | {"people": "2"}
    return [
        _TurnSpec(
            user=f"I'd like {food} food in the {area}.",
            user_mentions={"Food": food},
            state=search_state,
            act="Restaurant-Recommend",
            system=f"{name} is cheap, as cafes go.",
            system_mentions={"Name": name, "Price": "cheap", "Type": "cafe"},
            booked=False,
        ),
        _TurnSpec(
            user="Book it for 2, and what's the phone?",
            user_mentions={},
            state=booking_state,
            act="Booking-Book",
            system="You're booked: X7Y8. Ring 01223000111.",
            system_mentions={"Ref": "X7Y8", "Phone": "01223000111"},
            booked=True,
        ),
        _TurnSpec("Thanks!", {}, booking_state, "general-bye", "Goodbye.", {}, booked=True),
    ]


def build_dialog_21(number):
    """Return dialog `number` in MultiWOZ 2.1 format."""
    turns = _build_turn_specs(number)
    log = []
    for turn in turns:
        bookings = [{"reference": "X7Y8"}] if turn.booked else []
        book = {"booked": bookings, "people": turn.state.get("people", "")}
        semi = {"food": turn.state["food"], "area": turn.state["area"], "name": "not mentioned"}
        user_spans = [["", *mention, 0, 0] for mention in turn.user_mentions.items()]
        system_spans = [[turn.act, *mention, 0, 0] for mention in turn.system_mentions.items()]
        log += [
            {"text": turn.user, "metadata": {}, "span_info": user_spans},
            {
                "text": turn.system,
                "metadata": {"restaurant": {"semi": semi, "book": book}},
                "dialog_act": {turn.act: list(turn.system_mentions.items())},
                "span_info": system_spans,
            },
        ]
    goal = {"info": turns[0].state, "reqt": ["phone"], "book": {"people": "2"}}
    return {"goal": {"restaurant": goal, "hotel": {}, "message": ["eat"]}, "log": log}


def _build_dialog_22(number):
    """Return dialog `number` in MultiWOZ 2.2 format, and its entry in dialog_acts.json."""
    messages, annotations = [], {}
    for turn in _build_turn_specs(number):
        slot_values = {
            f"restaurant-{slot.replace('people', 'bookpeople')}": [value]
            for slot, value in turn.state.items()
        }
        frames = [{"service": "restaurant", "state": {"slot_values": slot_values}}]
        for text, mentions in (turn.user, turn.user_mentions), (turn.system, turn.system_mentions):
            turn_id = str(len(messages))
            pairs = [[_SLOT_NAMES_22[slot], value] for slot, value in mentions.items()]
            spans = [
                ["", slot, value, text.index(value), text.index(value) + len(value)]
                for slot, value in pairs
            ]
            annotations[turn_id] = {"dialog_act": {turn.act: pairs}, "span_info": spans}
            messages.append({"turn_id": turn_id, "utterance": text, "frames": frames})
    return {"dialogue_id": f"SNG{number}.json", "turns": messages}, annotations


def write_json(path, content):
    """Write `content` to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_multiwoz_directory(directory):
    """Write the database and the 2.1, 2.2 and ConvLab files into `directory`, and return it."""
    for domain, records in DATABASE.items():
        write_json(directory / f"db/{domain}_db.json", records)
    dialogs = {f"SNG{number}.json": build_dialog_21(number) for number in range(_DIALOG_COUNT)}
    write_json(directory / "MultiWOZ_2.1/data.json", dialogs)
    acts = {f"SNG{number}.json": _build_dialog_22(number)[1] for number in range(_DIALOG_COUNT)}
    write_json(directory / "MultiWOZ_2.2/dialog_acts.json", acts)
    (directory / "convlab").mkdir()
    for split, numbers in SPLIT_DIALOG_NUMBERS.items():
        name_21, name_22 = split.replace("validation", "val"), split.replace("validation", "dev")
        if split != "train":
            id_list = "".join(f"SNG{number}.json\n" for number in numbers)
            (directory / f"MultiWOZ_2.1/{name_21}ListFile.txt").write_text(id_list)
        write_json(
            directory / "MultiWOZ_2.2" / name_22 / "dialogues_001.json",
            [_build_dialog_22(number)[0] for number in numbers],
        )
        text = json.dumps({f"SNG{number}": build_dialog_21(number) for number in numbers})
        tokenized = text.replace("'", " '").replace(", a", " , a").replace('."', ' ."')
        with ZipFile(directory / f"convlab/{name_21}.json.zip", "w") as archive:
            archive.writestr(f"{name_21}.json", tokenized)
    return directory


def build_perfect_predictions(*numbers):
    """Return predictions that satisfy every goal of the dialogs `numbers`."""
    responses = [
        "[value_name] is [value_pricerange], as [type]s go.",
        "You're booked: [ref]. Ring [restaurant_phone].",
        "Goodbye.",
    ]
    return {
        f"sng{number}": [
            {"response": response, "state": {"restaurant": dict(turn.state)}}
            for response, turn in zip(responses, _build_turn_specs(number), strict=True)
        ]
        for number in numbers
    }


def query_database(task, states):
    """Return the match symbol for the last of a dialog's serialized `states`."""
    return task.query_database(reduce(task.append_state, states, None))
