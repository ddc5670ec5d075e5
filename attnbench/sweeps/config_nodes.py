"""A config's YAML as text with places. Each option parses its own text, where YAML would read `64:16` as 3856."""

import io
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from attnbench.errors import InputError, naming
from attnbench.memory import format_bytes
from attnbench.problem.options import suggestion

_LARGEST = 16_000_000  # characters, with each alias written out
_NODE_SIZE = 8  # what a node counts for, beside its text


def read_nodes(path: Path) -> Node:
    with open(path, "rb") as file:
        content = io.BytesIO(file.read(_LARGEST + 1))
    content.name = str(path)  # for the nodes' places
    too_large = InputError(f"{path} is too large: a config holds up to {format_bytes(_LARGEST)}, aliases written out")
    if len(content.getbuffer()) > _LARGEST:
        raise too_large
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root is not None and _expanded_size(root, {}) > _LARGEST:
            raise too_large
    except RecursionError:
        raise InputError(f"{path}: an alias holds itself, or the lists and mappings nest too deeply") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if "another document" in str(error.problem):
            raise InputError(f"{path} holds several YAML documents; list them under `grids` in one") from None
        hint = "; put quotes around a value that holds *, &, [, { or ': '" if "\\t" not in str(error.problem) else ""
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: not YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not a YAML file of UTF-8 text") from None
    if root is None:
        raise InputError(f"{path} is empty; the simplest config is {{mask: [a.mtx, b.mtx], d: [64, 128]}}")
    return root


def _expanded_size(node: Node, known: dict[Node, int]) -> int:
    if isinstance(node, ScalarNode):
        return _NODE_SIZE + len(node.value)
    if node not in known:
        children = node.value if isinstance(node, SequenceNode) else [child for pair in node.value for child in pair]
        known[node] = _NODE_SIZE + sum(_expanded_size(child, known) for child in children)
    return known[node]


def at(node: Node, key: str = "") -> AbstractContextManager[None]:
    """Start the message of any InputError from the block with this node's place."""
    place = f"{node.start_mark.name}, line {node.start_mark.line + 1}"
    return naming(f"{place}: {key}" if key else place)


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
    """`known` holds the options that may be its keys, which may be spelt with hyphens. Other keys stay as written."""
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
        if known is not None:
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
