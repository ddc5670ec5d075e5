"""A sweep's config: from YAML to its cases, with every fault reported before anything runs."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, SequenceNode

from attnbench.errors import InputError, naming
from attnbench.masks.text import relative_to
from attnbench.problem.case import DISTRIBUTIONS, OPTIONS, Case
from attnbench.problem.options import adapter, make_case, parse_option, suggestion
from attnbench.sweeps.config_masks import expand_mask
from attnbench.sweeps.config_nodes import at, items_of, mapping_of, read_nodes, text_of

_PACKAGE = Path(__file__).parents[1]
_LIST_VALUED = ("head_mask", "lengths", "kernel")  # a list is one value of these, and a list of lists is several
_MOST_CASES = 1_000_000
Axes = dict[str, list[Any]]


def shipped_configs() -> dict[str, Path]:
    """In a wheel they lie inside the package, and in a checkout beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_cases(config: str, overrides: Mapping[str, Any] | None = None) -> list[Case]:
    """The cases of a file or a shipped config, those that share a mask or a gold next to each other.

    `overrides` holds parsed options from the command line, which replace the config's in every grid.
    """
    if os.path.exists(config) and not os.path.isdir(config):
        path, folder = Path(config), Path(config).absolute().parent
    elif config in (shipped := shipped_configs()):
        path, folder = shipped[config], Path.cwd()
    else:
        raise InputError(f"{config}: no such file, and no shipped config; {suggestion(Path(config).stem, shipped)}")
    forced, forced_sources = _forced_axes(overrides or {})
    groups: dict[Any, dict[Any, list[Case]]] = {}
    for node, grid, exclusions in _grids(read_nodes(path)):
        ignored = {*forced, *(("mask", "head_mask") if {"mask", "head_mask"} & set(forced) else ())}
        axes = {name: _axis(name, value, folder) for name, value in grid.items() if name not in ignored}
        sources = _sources(axes, folder) | forced_sources
        with at(node):
            for case in _combinations(axes | forced, sources, exclusions):
                groups.setdefault(case.mask_key, {}).setdefault(case.gold_key, []).append(case)
    if not groups:
        raise InputError(f"{path}: `exclude` leaves no case")
    return [case for golds in groups.values() for cases in golds.values() for case in cases]


def _grids(root: Node) -> Iterator[tuple[Node, dict[str, Node], list[Axes]]]:
    """Each grid, with the keys beside `grids` as its defaults."""
    shared = {"grids": root} if isinstance(root, SequenceNode) else mapping_of(root, [*OPTIONS, "grids", "exclude"])
    listed, common = shared.pop("grids", None), _exclusions(shared.pop("exclude", None))
    for node in items_of(listed) if listed else [root]:
        own = mapping_of(node, [*OPTIONS, "exclude"]) if listed else {}
        exclusions = common + _exclusions(own.pop("exclude", None))
        yield node, shared | own, exclusions


def _exclusions(node: Node | None) -> list[Axes]:
    rules = [mapping_of(item, OPTIONS) for item in items_of(node)] if node else []
    return [{name: _axis(name, value, None) for name, value in rule.items()} for rule in rules]


def _axis(name: str, node: Node, folder: Path | None) -> list[Any]:
    """An option's parsed values. With no folder, masks stay as they are written."""
    items = items_of(node)
    if name in _LIST_VALUED and not any(isinstance(item, SequenceNode) for item in items):
        items = [node]
    values: list[Any] = []
    for item in items:
        for raw in _raw_values(name, item):
            with at(item, name):
                value = OPTIONS[name].default if raw is None else parse_option(name, raw)
                values += expand_mask(value, folder) if name == "mask" and value and folder else [value]
    return list(dict.fromkeys(values))


def _raw_values(name: str, node: Node) -> list[Any]:
    if name in _LIST_VALUED:
        return [[text for item in items_of(node) if (text := text_of(item, name)) is not None]]
    if name not in ("mask", "kernel_arg") or not isinstance(node, MappingNode):
        return [text_of(node, name)]
    lists = {key: [text_of(item, key) for item in items_of(value)] for key, value in mapping_of(node).items()}
    choices = [dict(zip(lists, choice, strict=True)) for choice in product(*lists.values())]
    if name == "kernel_arg":
        return choices
    if "pattern" not in lists:
        with at(node, name):
            raise InputError(
                "write {pattern: window, n: [512, 1024], radius: 8}, or a pattern with no space after its colon"
            )
    return [f"{keys.pop('pattern')}:" + ",".join(f"{key}={value}" for key, value in keys.items()) for keys in choices]


def _forced_axes(overrides: Mapping[str, Any]) -> tuple[Axes, dict[str, str]]:
    axes = {name: value if name == "dtype" else [value] for name, value in overrides.items()}
    if "mask" in axes:
        with naming("--mask"):
            axes["mask"] = expand_mask(overrides["mask"], Path.cwd())
    return axes, _sources(axes, Path.cwd())


def _sources(axes: Axes, folder: Path) -> dict[str, str]:
    """The full path for each name that is a file's."""
    masks = [*axes.get("mask", []), *(name for names in axes.get("head_mask", []) for name in names)]
    kernels = [*axes.get("baseline", []), *(name for names in axes.get("kernel", []) for name in names)]
    files = [name for name in kernels if name and re.search(r"\.(py(:\w+)?|cu|so[.\d]*|dylib)$", name)]
    files += [name for name in axes.get("inputs", []) if name not in DISTRIBUTIONS]
    sources = {name: relative_to(name, folder) for name in masks if name}
    return sources | {name: str(folder / os.path.expanduser(name)) for name in files}


def _combinations(axes: Axes, sources: dict[str, str], exclusions: list[Axes]) -> Iterator[Case]:
    if (count := math.prod(map(len, axes.values()))) > _MOST_CASES:
        raise InputError(f"this grid has {count:,} cases, and the limit is {_MOST_CASES:,}")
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
        if name in ("mask", "kernel_arg"):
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
