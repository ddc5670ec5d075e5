"""A sweep's config: from YAML to its cases, with every fault reported before anything runs."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from attnbench.errors import InputError, naming
from attnbench.kernels.external.files import kernel_file
from attnbench.masks.text import relative_to
from attnbench.problem.case import BASELINE_TYPES, DISTRIBUTIONS, OPTIONS, Case
from attnbench.problem.options import adapter, make_case, parse_option, suggestion
from attnbench.sweeps.config_files import count_patterns, expand_inputs, expand_mask
from attnbench.sweeps.config_nodes import at, items_of, mapping_of, read_nodes, text_of

_PACKAGE = Path(__file__).parents[1]
_MAPPING_VALUED = ("mask", "kernel_arg")  # a mapping is every combination of its lists
# A list is one value of these, and a list of lists is several.
_LIST_VALUED = [name for name, option in OPTIONS.items() if option.is_list and name not in _MAPPING_VALUED]
_MOST_CASES = 1_000_000
_EXPANSIONS = {"mask": expand_mask, "inputs": expand_inputs}
Axes = dict[str, list[Any]]


class _Grid(NamedTuple):
    node: Node
    options: dict[str, Node]
    exclusions: list[dict[str, Node]]


def shipped_configs() -> dict[str, Path]:
    """In a wheel they lie inside the package, and in a checkout beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_cases(config: str | None, overrides: Mapping[str, list[Any]] | None = None) -> list[Case]:
    """The cases of a file or a shipped config, those that share a mask or a gold next to each other.

    `overrides` holds each parsed value of the command line's options, which replace the config's in every grid. With
    no config, they are the one grid.
    """
    forced = _forced_axes(overrides or {})
    if config is None:
        _require_few(_size(forced))
        return _in_order(_combinations(forced, {}, []))
    if os.path.exists(config) and not os.path.isdir(config):
        path, folder = Path(config), Path(config).absolute().parent
    elif config in (shipped := shipped_configs()):
        path, folder = shipped[config], Path.cwd()
    else:
        raise InputError(f"{config}: no such file, and no shipped config; {suggestion(Path(config).stem, shipped)}")
    replaced = {*forced, *(("mask", "head_mask") if {"mask", "head_mask"} & set(forced) else ())}
    root = read_nodes(path)
    grids = list(_grids(root, replaced))
    listed = _size(forced) * sum(math.prod(_counts(grid.options)) for grid in grids)
    excluded = sum(sum(_counts(rule)) for grid in grids for rule in grid.exclusions)
    with at(root):
        _require_few(max(listed, excluded))
    axes = [_axes(grid.options, folder) for grid in grids]
    with at(root):
        _require_few(_size(forced) * sum(map(_size, axes)))  # now with the files of folders and globs
    cases: list[Case] = []
    for grid, own in zip(grids, axes, strict=True):
        sources = _sources(own, folder) | _sources(forced, Path.cwd())
        exclusions = [_axes(rule, None) for rule in grid.exclusions]
        with at(grid.node):
            cases += _combinations(own | forced, sources, exclusions)
    if not cases:
        raise InputError(f"{path}: `exclude` leaves no case")
    return _in_order(cases)


def _in_order(cases: Iterable[Case]) -> list[Case]:
    groups: dict[Any, dict[Any, list[Case]]] = {}
    for case in cases:
        groups.setdefault(case.mask_key, {}).setdefault(case.gold_key, []).append(case)

    def type_rank(alike: list[Case]) -> int:
        return BASELINE_TYPES.index(alike[0].dtype) if any(case.baseline for case in alike) else 0

    return [case for golds in groups.values() for alike in sorted(golds.values(), key=type_rank) for case in alike]


def _grids(root: Node, replaced: set[str]) -> Iterator[_Grid]:
    """Each grid, with the keys beside `grids` as its defaults, and without the options that are replaced."""
    shared = {"grids": root} if isinstance(root, SequenceNode) else mapping_of(root, [*OPTIONS, "grids", "exclude"])
    listed, common = shared.pop("grids", None), _exclusions(shared.pop("exclude", None))
    for node in items_of(listed) if listed else [root]:
        own = mapping_of(node, [*OPTIONS, "exclude"]) if listed else {}
        exclusions = common + _exclusions(own.pop("exclude", None))
        yield _Grid(node, {name: value for name, value in (shared | own).items() if name not in replaced}, exclusions)


def _exclusions(node: Node | None) -> list[dict[str, Node]]:
    return [mapping_of(item, OPTIONS) for item in items_of(node)] if node else []


def _counts(options: dict[str, Node]) -> list[int]:
    """How many values each option has, found without making them. A folder or a glob counts as one."""

    def count(name: str, item: Node) -> int:
        if name in _MAPPING_VALUED and isinstance(item, MappingNode):
            lists = _lists_of(item).values()
            return math.prod(sum(count_patterns(f"={text}") for text in texts) for texts in lists)
        return count_patterns(str(text_of(item, name))) if name == "mask" else 1

    return [sum(count(name, item) for item in _items(name, node)) for name, node in options.items()]


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _require_few(count: int) -> None:
    if count > _MOST_CASES:
        found = f"{count:,}" if count < 10**18 else f"about 10^{math.log10(count):.0f}"
        raise InputError(f"the lists make {found} cases, and the limit is {_MOST_CASES:,}")


def _items(name: str, node: Node) -> list[Node]:
    items = items_of(node)
    return [node] if name in _LIST_VALUED and not any(isinstance(item, SequenceNode) for item in items) else items


def _lists_of(node: Node) -> dict[str, list[str | None]]:
    return {key: [text_of(item, key) for item in items_of(value)] for key, value in mapping_of(node).items()}


def _axes(options: dict[str, Node], folder: Path | None) -> Axes:
    """Each option's parsed values. With no folder, masks and inputs stay as they are written."""
    axes: Axes = {}
    for name, node in options.items():
        values: list[Any] = []
        for item in _items(name, node):
            for raw in _raw_values(name, item):
                with at(item, name):
                    value = OPTIONS[name].default if raw is None else parse_option(name, raw)
                    values += _expanded(name, value, folder) if folder else [value]
        axes[name] = list(dict.fromkeys(values))
    return axes


def _expanded(name: str, value: Any, folder: Path) -> list[Any]:
    return _EXPANSIONS[name](value, folder) if name in _EXPANSIONS and value else [value]


def _raw_values(name: str, node: Node) -> list[Any]:
    if name in _LIST_VALUED:
        return [[text for item in items_of(node) if (text := text_of(item, name)) is not None]]
    if name == "mask" and isinstance(node, ScalarNode) and re.fullmatch(r"\w+=[-\d./]+([&+].*)?", node.value):
        with at(node, name):
            raise InputError(f"{node.value!r} looks like the end of a pattern that YAML split at a comma: quote it")
    if name not in _MAPPING_VALUED or not isinstance(node, MappingNode):
        return [text_of(node, name)]
    lists = _lists_of(node)
    choices = [dict(zip(lists, choice, strict=True)) for choice in product(*lists.values())]
    if name == "kernel_arg":
        return choices
    if "pattern" not in lists:
        with at(node, name):
            raise InputError(
                "write {pattern: window, n: [512, 1024], radius: 8}, or a pattern with no space after its colon"
            )
    return [f"{keys.pop('pattern')}:" + ",".join(f"{key}={value}" for key, value in keys.items()) for keys in choices]


def _forced_axes(overrides: Mapping[str, list[Any]]) -> Axes:
    axes: Axes = {}
    for name, values in overrides.items():
        with naming(f"--{name}"):
            if name == "mask":
                _require_few(sum(map(count_patterns, values)))
            axes[name] = list(dict.fromkeys(one for value in values for one in _expanded(name, value, Path.cwd())))
    return axes


def with_full_paths(case: Case) -> Case:
    """The same case for a process in another folder. The cases of a config are like that already."""
    sources = _sources({name: [getattr(case, name)] for name in OPTIONS}, Path.cwd())
    return replace(case, sources=sources | dict(case.sources))


def _sources(axes: Axes, folder: Path) -> dict[str, str]:
    """Each name that holds a path, with that path in full."""
    masks = [*axes.get("mask", []), *(name for names in axes.get("head_mask", []) for name in names)]
    kernels = [*axes.get("baseline", []), *(name for names in axes.get("kernel", []) for name in names)]
    inputs = [name for name in axes.get("inputs", []) if name not in DISTRIBUTIONS]
    sources = {name: relative_to(name, folder) for name in masks if name}
    sources |= {name: file.spec_from(folder) for name in kernels if name and (file := kernel_file(name))}
    return sources | {name: str(folder / os.path.expanduser(name)) for name in inputs}


def _combinations(axes: Axes, sources: dict[str, str], exclusions: list[Axes]) -> Iterator[Case]:
    for choice in product(*axes.values()):
        values = dict(zip(axes, choice, strict=True))
        rules = [rule for rule in exclusions if _matches(rule, values)]
        excluded = tuple(name for rule in rules for names in rule.get("kernel", []) for name in names)
        if any("kernel" not in rule for rule in rules) or (values.get("kernel") and {*values["kernel"]} <= {*excluded}):
            continue
        case = make_case(values)
        names = {*case.mask_names, *case.kernel, case.baseline, case.inputs}
        yield replace(case, excluded=excluded, sources={name: sources[name] for name in names if name in sources})


def _matches(rule: Axes, values: Mapping[str, Any]) -> bool:
    def fits(name: str, wanted: Any) -> bool:
        value = values.get(name, OPTIONS[name].default)
        return value == wanted or (name == "mask" and fnmatchcase(str(value), str(wanted)))

    return all(any(fits(name, wanted) for wanted in listed) for name, listed in rule.items() if name != "kernel")


def config_schema() -> dict[str, Any]:
    """A JSON Schema of configs, for editors."""

    def one_or_list(schema: dict[str, Any]) -> dict[str, Any]:
        return {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 1}]}

    def mapping(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def value(name: str) -> dict[str, Any]:
        if name in _MAPPING_VALUED:
            return {"type": ["string", "object", "null"]}
        schema = adapter(name).json_schema()
        return one_or_list(schema["items"]) if name in _LIST_VALUED else schema

    options = {name: {"$ref": f"#/$defs/{name}"} for name in OPTIONS}
    definitions = {name: {"description": option.help, **one_or_list(value(name))} for name, option in OPTIONS.items()}
    grid = options | {"exclude": {"$ref": "#/$defs/exclude"}}
    definitions |= {"exclude": one_or_list(mapping(options)), "grids": {"type": "array", "items": mapping(grid)}}
    grids = {"$ref": "#/$defs/grids"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "attnbench sweep",
        "anyOf": [mapping(grid | {"grids": grids}), grids],
        "$defs": definitions,
    }
