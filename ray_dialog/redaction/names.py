"""Detect people's names by their keys, by introductions, and in replies to a request for one."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from faker.providers.lorem import en_US as english_words
from faker.providers.person import en as english_names
from faker.providers.person import en_US as american_names

from ray_dialog.redaction.values import Passage, Value, normalize_text

_NON_NAMES = frozenset(
    re.findall(
        r"\w+",
        """i im am is are was were has been got an oh ah password
        its thats hello hi hey ok okay yep thanks email mail username id zip
        mr mrs ms miss dr jr sr madam unknown null none na anonymous customer agent user assistant
        spelled spelt misspelled incorrect listed registered""",
    )
)
COMMON_WORDS = _NON_NAMES.union(
    map(str.lower, english_words.Provider.word_list),
    *english_words.Provider.parts_of_speech.values(),
)
"""Lowercase English words. Some are also names, such as `will`."""
FIRST_NAMES, SURNAMES = (
    sorted(name for name in names if name.isalpha() and name.lower() not in COMMON_WORDS)
    for names in (american_names.Provider.first_names, american_names.Provider.last_names)
)
"""The surrogates of names."""
_LISTED_NAMES = frozenset(
    normalize_text(name)
    for provider in (american_names.Provider, english_names.Provider)
    for name in (*provider.first_names, *provider.last_names)
).difference(_NON_NAMES)

_MAX_WORD_COUNT = 4
_PERSON = (
    "customer|client|user|contact|passenger|guest|patient|recipient|sender|agent|member|person"
    "|personal|requester|caller|employee|(?:card)?holder"
)
_NAME_PART = "(?:full|first|middle|last|given|family|maiden)"
_NAME_KEY = re.compile(rf"\b(?:(?:{_NAME_PART} ?|(?:{_PERSON})s? |sur)name)$")
_POSSIBLE_NAME_KEY = re.compile(rf"(?:^|\b(?:{_PERSON})s? ?)name$|\b(?:{_PERSON})$")
_SURNAME_CUE = re.compile(r"(?:last|family|maiden|sur)[ _]?name|^(?:m[rs]|miss|dr)", re.IGNORECASE)
_CUE = re.compile(
    rf"\b(?:(?P<definite>(?:my |{_NAME_PART}[ _]?|(?:{_PERSON})[ _]|sur|(?:^|(?<=[,.] )))name"
    r"(?: is\b:?|['’]?s\b|['\"*]{0,2} ?[:=])|(?:mrs?|ms|dr)\b\.?)"
    r"|name is|i['’]?m|i am|this is|it['’]?s|hi|hello|hey|dear|thanks|thank you|regards|miss"
    r"|(?:account|profile)\b[\w ]{0,24}? (?:for|under|of))[\s,'\"*]{1,4}+",
    re.IGNORECASE | re.MULTILINE,
)
_REQUEST = re.compile(
    rf"\b(?:your (?:\w+ )?|{_NAME_PART} ?|a |and |sur)name\b|\bname (?:please|or|and|on)\b"
    r"|\bwhom? (?:am i|i am|do i)\b",
    re.IGNORECASE,
)
_HOUSE_NUMBER = re.compile(r"\b\d{1,4} \w")
_LETTERS = re.compile(r"[^\W\d_]{2,}")
_WORD = re.compile(
    r"(?<![\w@'’-])(?:[A-Z]\.? )?((?:[^\W\d_]['’])?[^\W\d_]++(?:-[^\W\d_]++){0,3}+)"
    r"(?![\w@]|['’](?!s\b)\w|\.\w+@) {0,2}"
)


def detect_names(passage: Passage, name_keys: tuple[str, ...]) -> Iterator[Value]:
    """Yield each word of the names in `passage`. The values of `name_keys` are names too."""
    text, key = passage.text, passage.key
    if key is not None:
        if (certainty := _classify_key(key, name_keys)) == "definite":
            words = [word for word in text.split() if not re.search(r"[\d@_]", word)]
            yield from _create_values(words, key)
        elif certainty == "possible":
            yield from _create_values(_read_name(text.title(), 0, is_definite=False), key)
    if " " in text:
        yield from _find_introduced_names(text)
    if passage.request and _REQUEST.search(passage.request):
        for line in text.splitlines():
            yield from _create_values(_find_requested_name(line), "")


@lru_cache(maxsize=1024)
def _classify_key(key: str, name_keys: tuple[str, ...]) -> Literal["definite", "possible"] | None:
    if _NAME_KEY.search(key) or any(f" {key}".endswith(f" {name}") for name in name_keys):
        return "definite"
    return "possible" if _POSSIBLE_NAME_KEY.search(key) else None


@lru_cache(maxsize=256)  # for the system prompt, which most dialogs share
def _find_introduced_names(text: str) -> list[Value]:
    return [
        value
        for cue in _CUE.finditer(text)
        for value in _create_values(_read_name(text, cue.end(), bool(cue["definite"])), cue[0])
    ]


def _create_values(words: list[str], cue: str) -> Iterator[Value]:
    parts = [normalize_text(part) for word in words for part in _LETTERS.findall(word)]
    for index, part in enumerate(parts):
        if part not in _NON_NAMES:
            is_surname = index > 0 or (len(parts) == 1 and bool(_SURNAME_CUE.search(cue)))
            yield Value("name", part, is_surname=is_surname)


def _read_name(text: str, offset: int, is_definite: bool) -> list[str]:
    """Return the words of the name at `offset`. Unless `is_definite`, the first must be listed."""
    words: list[str] = []
    while len(words) < _MAX_WORD_COUNT and (match := _WORD.match(text, offset)):
        word, normalized, offset = match[1], normalize_text(match[1]), match.end()
        is_listed, is_capitalized = normalized in _LISTED_NAMES, word[0].isupper()
        if normalized in COMMON_WORDS:
            is_name = is_listed and (is_capitalized or (bool(words) and words[0].islower()))
            is_name &= bool(words) or is_definite or _starts_with_listed_name(text, offset)
        elif words:
            ends_line = text[offset : offset + 1] in ("", "\n")
            is_name = is_listed or ends_line or is_capitalized == words[0][0].isupper()
        else:
            is_name = is_definite or (is_listed and is_capitalized)
        if not is_name:
            break
        words.append(word)
    return words


def _starts_with_listed_name(text: str, offset: int) -> bool:
    match = _WORD.match(text, offset)
    return match is not None and _is_only_a_name(match[1])


def _is_only_a_name(word: str) -> bool:
    return (normalized := normalize_text(word)) in _LISTED_NAMES and normalized not in COMMON_WORDS


def _find_requested_name(line: str) -> list[str]:
    """Return the first listed name or pair of uncommon words, before any street address."""
    for match in _WORD.finditer(line):
        if _HOUSE_NUMBER.search(line, max(match.start() - 40, 0), match.start()):
            break
        words = _read_name(line, match.start(), is_definite=True)
        is_delimited = match.start() == 0 or match[0].istitle()
        if any(map(_is_only_a_name, words)) or (len(words) > 1 and is_delimited):
            return words
    return []
