"""A config's YAML as text with places. Each option parses its own text, where YAML would read `64:16` as 3856."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from attnbench.errors import InputError, naming
from attnbench.problem.options import suggestion


def read_nodes(path: Path) -> Node:
    try:
        with open(path, "rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "; put quotes around a value that holds *, &, [, { or ': '" if "\\t" not in str(error.problem) else ""
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: not YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not a YAML file of UTF-8 text") from None
    if root is None:
        raise InputError(f"{path} is empty; the simplest config is {{mask: [a.mtx, b.mtx], d: [64, 128]}}")
    return root


def at(node: Node, key: str = "") -> AbstractContextManager[None]:
    """Start the message of any InputError from the block with this node's place."""
    return naming(f"{node.start_mark.name}, line {node.start_mark.line + 1}" + f": {key}" * bool(key))


def items_of(node: Node) -> list[Node]:
    """A value or a list, as a list."""
    if not isinstance(node, SequenceNode):
        return [node]
    if not node.value:
        with at(node):
            raise InputError("the list is empty, so there would be no cases")
    return node.value


def text_of(node: Node, key: str) -> str | None:
    if not isinstance(node, ScalarNode):
        with at(node, key):
            raise InputError(
                f"should be a single value, not a {'list' if isinstance(node, SequenceNode) else 'mapping'}"
            )
    return None if node.tag.endswith(":null") else node.value


def mapping_of(node: Node, known: Collection[str] | None = None) -> dict[str, Node]:
    if not isinstance(node, MappingNode):
        with at(node):
            raise InputError("keys and values are expected here, such as `d: 64`, with a space after the colon")
    found: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key_node, value in node.value:
        key = str(text_of(key_node, "a key"))
        if key == "<<":
            for other in reversed(items_of(value)):
                merged |= mapping_of(other, known)
            continue
        key = key.replace("-", "_")
        with at(key_node):
            if "=" in key:
                raise InputError(f"{key!r} looks like the end of a pattern that YAML split at a comma: quote it")
            if known is not None and key not in known:
                raise InputError(f"unknown key {key!r}; {suggestion(key, known)}")
            if key in found:
                raise InputError(f"{key} is given twice; list its values once, as in {key}: [a, b]")
        found[key] = value
    return merged | found
