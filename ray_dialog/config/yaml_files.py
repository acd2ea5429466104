"""The YAML of settings: `1e3` is a number, `010` is ten, and text settings keep their spelling."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

MAX_DEPTH, MAX_NODES = 20, 100_000

_VERBATIM_SUFFIXES = (
    ".data.path",
    ".data.split_by",
    ".data.keywords",
    ".data.encoding",
    ".data.timestamp_format",
    ".model.name",
    ".model.init_from",
    ".algorithm.phi",
    ".algorithm.reward_model",
    ".algorithm.reward_label",
    ".algorithm.judge_model",
    ".algorithm.judge_rubric",
    ".environment.simulator",
    ".environment.simulator_model",
    "_column",
    "_speakers",
)
_TAG_PREFIX = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_EXPONENT = "[eE][-+]?[0-9]+"
_NUMBER_PATTERNS = {
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+)\Z",
    "float": rf"[-+]?(({_DIGITS}\.[0-9_]*|\.{_DIGITS})({_EXPONENT})?|{_DIGITS}{_EXPONENT})\Z",
}
_DEPTH_MESSAGE = f"it is nested too deeply; the limit is {MAX_DEPTH} levels"


class _Loader(yaml.SafeLoader):
    """Without YAML 1.1's octal and base-60 numbers and its dates."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        character: [entry for entry in entries if entry[0].endswith(("bool", "null", "merge"))]
        for character, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    """Quotes any string that `_Loader` or a YAML 1.1 parser would read as another type."""


def _construct_integer(_: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)


_Loader.add_constructor(f"{_TAG_PREFIX}int", _construct_integer)
for _name, _pattern in _NUMBER_PATTERNS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG_PREFIX + _name, re.compile(_pattern), "+-.0123456789")


def is_verbatim_key(key: str) -> bool:
    """Return whether the dotted `key` ends with a setting whose value is text, such as `007`."""
    return f".{key}".endswith(_VERBATIM_SUFFIXES)


def parse_yaml(text: str) -> Any:
    """Return the value of a YAML document. Raises ValueError if it is invalid or too large."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _prepare_node(root, "", 1, count(1))
        return loader.construct_document(root)
    except RecursionError:
        raise ValueError(_DEPTH_MESSAGE) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def format_yaml(values: Any) -> str:
    """Return a document from which `parse_yaml` reads `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def _prepare_node(node: yaml.Node, key: str, depth: int, node_counter: Iterator[int]) -> None:
    """Check the size with aliases expanded, reject duplicate keys, and tag verbatim values."""
    if depth > MAX_DEPTH:
        raise ValueError(_DEPTH_MESSAGE)
    if next(node_counter) > MAX_NODES:
        raise ValueError(f"it has too many values; the limit is {MAX_NODES:,}")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare_node(item, key, depth + 1, node_counter)
    elif isinstance(node, yaml.MappingNode):
        names = set()
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise ValueError(f"the key on line {name_node.start_mark.line + 1} is not text")
            if (name := name_node.value) in names and name != "<<":
                raise ValueError(f"found duplicate key {name}")
            names.add(name)
            _prepare_node(value_node, f"{key}.{name}", depth + 1, node_counter)
    elif is_verbatim_key(key) and node.tag.endswith(("int", "float", "bool")):
        node.tag = f"{_TAG_PREFIX}str"
