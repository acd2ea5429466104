"""Which values are replaced, and by what."""

import json
import re
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import iban, luhn

from ray_dialog.redaction.personal_data import PersonalData
from ray_dialog.tasks.chat.record_formats import parse_record
from ray_dialog.tasks.chat.records import Record
from tests.chats import (
    create_chat_task,
    make_assistant_message,
    make_tool_message,
    make_user_message,
)


def detect_data(messages, columns=None, **settings):
    task = create_chat_task(**settings)
    dialog = parse_record(Record("id", messages), task, Counter()).dialog
    return PersonalData(dialog, columns or {}, task)


def redact_text(text, request="Hello.", response="OK.", seed="0", **options):
    """Return the redacted user's message `text`, which answers `request`."""
    messages = [make_assistant_message(request), make_user_message(text)]
    data = detect_data([*messages, make_assistant_message(response)], **options)
    return data.redact_dialog(seed).turns[1].user


def get_digits(text):
    return re.sub(r"\D", "", text)


def get_shape(text):
    return re.sub(r"\d", "0", text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Write to jane.doe+shop@mail.co.uk.", "jane.doe"),
        ("It's josé@büro.de", "josé"),
        ("jdoe @ email.com", "jdoe"),
        ("jdoe@emailcom", "jdoe"),
        ("(060) 159-9344", "159-9344"),
        ("12345   116.048.7515, thanks", "048.7515"),
        ("12345(656)716-1078", "716-1078"),
        ("+44 20 7946 0958 12345", "7946 0958"),
        ("+4915123456789", "23456789"),
        ("020 7946 0958", "7946 0958"),
        ("06 12 34 56 78", "34 56 78"),
        ("My mobile is 98765 43210", "43210"),
        ("phone: 1112223333", "2223333"),
        ("Try 4155552671", "5552671"),
        ("4111111111111111", "11111111"),
        ("1234-5678-9012-3456", "9012-3456"),
        ("3782 822463 10005", "822463"),
        ("the card ending in 2478", "2478"),
        ("GB82 WEST 1234 5698 7654 32 is mine", "5698 7654"),
        ("Account number is 00123456", "123456"),
        ("Account ID: KUZUIAPNOV", "KUZUIAPNOV"),
        ("078-05-1120", "1120"),
        ("my name is zorblat quux and I wait", "quux"),
        ("Hi, I'm Jane Quux.", "Quux"),
        ("Ask Dr. Quux", "Quux"),
        ("My name is Ann Quux, or aquux42", "quux42"),
    ],
)
def test_a_personal_value_is_replaced(text, value):
    assert value not in redact_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "Order ID: 4155552671",
        "order #112-1234567-1234567",
        "tracking number 4111111111111111",
        "My order 123-456-7890 is late",
        "It costs $1234567.89, or 1,299.00 for 3@10",
        "On 2024-05-12 10:30, or 01-02-2024 10:30",
        "My account balance is 123456.78",
        "Server 192.168.100.200, version 1.2.3, 02134-6789",
        "I am happy. Thanks, that will do. The product name is Blue Kettle",
    ],
)
def test_other_values_remain(text):
    assert redact_text(text) == text


def test_a_bare_number_is_classified_by_the_request_and_by_labels_elsewhere():
    number = "1112223333"
    assert redact_text(number, "Your phone number?") != number
    assert redact_text(number, "Your order ID?") == number
    both = "Your account ID and order ID?"
    assert redact_text(number, both) != number
    assert redact_text(number, both, f"Order {number} has shipped.") == number
    account_id, order_id = redact_text(f"AB12CD34EF {number}", both).split()
    assert (account_id != "AB12CD34EF", order_id) == (True, number)


def test_a_reply_to_a_request_for_a_name_is_a_name():
    assert redact_text("sure, Zorblat Quux") == "sure, Zorblat Quux"
    assert re.fullmatch(
        r"sure, (?!Zorb)\w+ (?!Quux)\w+", redact_text("sure, Zorblat Quux", "Your name?")
    )


def test_variants_of_a_phone_number_share_their_digits_and_keep_their_format():
    variants = "(977) 625-2661", "977.625.2661", "9776252661", "+1 977 625 2661", "625-2661"
    surrogates = redact_text("; ".join(variants) + "; ending in 2661").split("; ")
    assert list(map(get_shape, surrogates[:-1])) == list(map(get_shape, variants))
    full_number = "1" + get_digits(surrogates[0])
    assert all(full_number.endswith(get_digits(text)) for text in surrogates)
    assert "2661" not in full_number


def test_a_zip_code_before_a_phone_number_remains():
    assert re.fullmatch(r"02134 (?!977)\d{3}-\d{3}-\d{4}", redact_text("02134 977-625-2661"))


def test_international_and_national_forms_share_their_digits():
    international, national = redact_text("+442079460958, 020 7946 0958").split(", ")
    assert international == "+44" + get_digits(national)[1:] != "+442079460958"


def test_variants_of_names_and_addresses_keep_their_case():
    text = "José Quux; jose quux; QUUX; jq7@a.com; JQ7@A.COM; jq7@b.com"
    redacted = redact_text(text, columns={"customer": {"fullName": "José Quux"}})
    name, lower_name, surname, address, upper_address, other_address = redacted.split("; ")
    assert (name.istitle(), lower_name, surname) == (True, name.lower(), name.split()[1].upper())
    assert re.fullmatch(r"[a-z]{2}\d@example.com", address)
    assert (upper_address, other_address) == (address.upper(), address.replace(".com", ".org"))
    assert "quux" not in redacted.lower()


def test_a_name_that_is_a_common_word_is_replaced_only_as_a_name():
    redacted = redact_text("My name is Will Smith. Will you ask Will? I will. Will, hi")
    name = redacted.split()[3]
    assert name != "Will"
    assert redacted.endswith(f". Will you ask {name}? I will. {name}, hi")


def test_cards_and_ibans_keep_valid_check_digits():
    text = "4111 1111 1111 1234; DE89370400440532013000; ending in 1234; $1234"
    card, account, suffix, price = redact_text(text).split("; ")
    assert luhn.is_valid(get_digits(card))
    assert iban.is_valid(account, check_country=False)
    assert (account[:2], suffix[-4:], price) == ("DE", card[-4:], "$1234")


def test_settings_add_name_keys_and_keep_values():
    text = "Zorblat: call 1-800-555-0100 or Help@Shop.com"
    options = {"redact_keep": "+1 800 555 0100,help@shop.com", "columns": {"payTo": "Zorblat"}}
    assert redact_text(text, **options) == text
    name, rest = redact_text(text, redact_name_keys="payTo", **options).split(":")
    assert (name != "Zorblat", rest) == (True, text.split(":")[1])


def test_every_part_of_a_dialog_gets_the_same_surrogates():
    result = '{"first_name":"Zo\\u00eb","phone":9776252661,"price":12.50,"zq1@a.com":["a\\nZoë"]}'
    arguments = {"to": ["977-625-2661"], "who": {"email": "zq1@a.com"}, "order_id": 4155552671}
    data = detect_data(
        [
            {"role": "system", "content": "Serve Zoë."},
            make_user_message("Use (977) 625-2661"),
            make_assistant_message("OK, Zoë", ("find", arguments)) | {"reasoning": "zq1@a.com?"},
            make_tool_message("find", result),
            make_assistant_message("Sent to zq1@a.com."),
        ]
    )
    assert data.count_values() == {"name": 1, "phone": 1, "email": 1}
    dialog = data.redact_dialog("0")
    first_turn, last_turn = dialog.turns
    name, email = dialog.system[6:-1], first_turn.reasoning[:-1]
    phone = get_digits(first_turn.user)
    assert not re.search("Zo[ë\\\\]|zq1|2661", repr(dialog))
    assert first_turn.response.startswith(f"OK, {name}\n[call] find(")
    called = {key: json.loads(value) for key, value in first_turn.calls[0].arguments}
    assert get_digits(called.pop("to")[0]) == phone
    assert called == {"who": {"email": email}, "order_id": 4155552671}
    (redacted_result,) = last_turn.results
    assert redacted_result.json_text == (
        f'{{"first_name":"{name}","phone":{phone},"price":12.50,"{email}":["a\\n{name}"]}}'
    )
    assert (redacted_result.values[:2], redacted_result.call_index) == ((name, phone), 0)
    assert last_turn.response == f"Sent to {email}."


def test_surrogates_depend_on_the_seed_and_not_on_the_values():
    text = "My name is Jane Doe, jdoe1@a.com, 977-625-2661"
    other_text = "My name is Zorblat Quux, zqux7@b.org, 415-000-1234"
    assert redact_text(text) == redact_text(other_text) != redact_text(text, seed="1")


def test_distinct_values_get_distinct_surrogates():
    names = ["Zq" + "".join(chr(97 + int(digit)) for digit in str(n)) for n in range(1500)]
    text = " ".join(names)
    columns = {"people": [{"first_name": name} for name in names]}
    assert len(set(redact_text(text, columns=columns).split()) - set(names)) == len(names)


_FRAGMENTS = st.sampled_from(
    [*'@.-+( )"\\\n0٣İß²é', "977", "625 2661", "a1", "phone ", "account id ", "my name is ", "Ann"]
)


@given(st.lists(_FRAGMENTS, max_size=20).map("".join))
def test_any_text_leaves_calls_and_results_well_formed(text):
    messages = [
        make_user_message(text),
        make_assistant_message(None, ("find", {"phone": text, "account_id": text})),
        make_tool_message("find", {"last_name": text, "phone": 9776252661.0}),
        make_assistant_message("OK."),
    ]
    data = detect_data(messages)
    for dialog in (data.redact_dialog("0"), data.mask_dialog()):
        assert [key for key, _ in dialog.turns[0].calls[0].arguments] == ["account_id", "phone"]
        assert list(json.loads(dialog.turns[1].results[0].json_text)) == ["last_name", "phone"]


@pytest.mark.parametrize(
    "unit", ["a", "1", "0 ", "a.", "a-", "a@", "@a.", "+1 ", "1-", "A ", "phone ", "Ann ", "a1_"]
)
def test_time_is_linear_in_the_length_of_a_repetitive_text(unit):
    def measure_seconds(length):
        start_time = time.process_time()
        redact_text(f"a@{unit * (length // len(unit))} 977-625-2661", "Your name and account ID?")
        return time.process_time() - start_time

    assert measure_seconds(8000) < 24 * measure_seconds(1000) + 0.05
