"""Reading settings from YAML files and `--set`, in that order."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from ..utils.errors import SetupError
from .dialects.tensorrt_llm import FOREIGN_KEYS, drop_foreign_keys
from .settings import ROLES, FleetSettings, RouterSettings, Settings, WorkerSettings

Tree = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

_SECTIONS = {f"{role}_servers": role for role in ROLES}
_OFF_IF_NULL = ("cuda_graph_config", "speculative_config")


class _Loader(yaml.SafeLoader):
    """YAML forbids a repeated key, but PyYAML lets the last one win."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"the key {key.value} of line {lines[key.value]} comes again"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return mapping


def load_settings(
    files: Iterable[Path] = (), flags: Mapping[str, Any] | None = None, sets: Iterable[str] = ()
) -> Settings:
    """Layer the files, the flags (by dotted path; None is unset) and the `PATH=VALUE` pairs.

    A later layer wins. Within a layer, a fleet's section wins over the top level.
    """
    layers = [
        *(_read_file(path) for path in files),
        *(_nest(path, value) for path, value in (flags or {}).items() if value is not None),
        _merge(*(_parse_set(pair) for pair in sets)),
    ]
    warned: set[str] = set()
    router: Tree = {}
    fleets: dict[str, Tree] = {role: {} for role in ROLES}
    for layer in layers:
        sections = {name: layer.pop(name, None) or {} for name in _SECTIONS}
        shared = drop_foreign_keys(layer, warned)
        _check_keys(shared, (RouterSettings, FleetSettings, WorkerSettings), "")
        router = _merge(router, _only(shared, RouterSettings))
        for name, section in sections.items():
            if not isinstance(section, dict):
                raise SetupError(f"{name} must hold settings, such as num_instances or urls.")
            section = drop_foreign_keys(section, warned)
            _check_keys(section, (FleetSettings, WorkerSettings), f"{name}.")
            fleets[_SECTIONS[name]] = _merge(fleets[_SECTIONS[name]], shared, section)
    return Settings(
        router=_build(RouterSettings, router),
        fleets={role: _build(FleetSettings, fleets[role]) for role in ROLES},
        workers={role: _build(WorkerSettings, fleets[role]) for role in ROLES},
    )


def as_sets(flags: Mapping[str, Any]) -> list[str]:
    """The flags as `PATH=VALUE` pairs, for a child process."""
    return [f"{path}={json.dumps(value)}" for path, value in flags.items() if value is not None]


def _read_file(path: Path) -> Tree:
    try:
        tree = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{path} is not valid YAML: {_describe(error)}.") from None
    if not isinstance(tree, dict | None):
        raise SetupError(f"{path} must hold `key: value` lines.")
    return tree or {}


def _parse_set(pair: str) -> Tree:
    path, equals, text = pair.partition("=")
    if not path or not equals:
        raise SetupError(f"--set takes PATH=VALUE, not {pair!r}.")
    try:
        return _nest(path.strip(), yaml.load(text, _Loader))
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(
            f"--set {path}: the value is not valid YAML: {_describe(error)}."
        ) from None


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, on line {error.problem_mark.line + 1}"
    return " ".join(str(error).split())


def _nest(path: str, value: Any) -> Tree:
    head, dot, rest = path.partition(".")
    return {head: _nest(rest, value) if dot else value}


def _merge(*trees: Tree) -> Tree:
    merged: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            both_trees = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = _merge(merged[key], value) if both_trees else value
    return merged


def _only(tree: Tree, model: type[BaseModel]) -> Tree:
    return {key: value for key, value in tree.items() if key in model.model_fields}


def _without_nulls(tree: Tree) -> Tree:
    """Null restores the default, even over an earlier layer, except where it turns a thing off."""
    kept = {k: v for k, v in tree.items() if v is not None or k in _OFF_IF_NULL}
    return {key: _without_nulls(v) if isinstance(v, dict) else v for key, v in kept.items()}


def _known_paths(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{path}" for path in _known_paths(type(field.default)))


def _given_paths(tree: Tree) -> Iterator[str]:
    for key, value in tree.items():
        if value is not None:
            yield str(key)
        if isinstance(value, dict):
            yield from (f"{key}.{path}" for path in _given_paths(value))


def _check_keys(tree: Tree, models: Iterable[type[BaseModel]], section: str) -> None:
    known = [path for model in models for path in _known_paths(model)]
    if dotted := next((key for key in tree if "." in str(key)), None):
        raise SetupError(f"Unknown setting {section}{dotted}. In a file, nest keys by indenting.")
    for path in _given_paths(tree):
        if path not in known:
            candidates = [*known, *FOREIGN_KEYS, *([] if section else _SECTIONS)]
            misplaced = [c for c in known if c.rpartition(".")[2] == path.rpartition(".")[2]]
            nearest = misplaced or difflib.get_close_matches(path, candidates, n=1)
            hint = f" Did you mean {section}{nearest[0]}?" if nearest else ""
            raise SetupError(f"Unknown setting {section}{path}.{hint}")


def _build(model: type[Model], tree: Tree) -> Model:
    try:
        return model.model_validate(_without_nulls(_only(tree, model)))
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(part for part in problem["loc"] if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ")
        if not path:  # it is about several settings, and names them
            raise SetupError(f"{message}.") from None
        raise SetupError(f"{path} cannot be {problem['input']!r}: {message}.") from None
