"""Fleets in a few characters: `1P1D`, `2M`, `2P:tp4+1D:tp8`, `1M:max_num_tokens=64`."""

import re
from dataclasses import dataclass

from ..core.config.settings import ROLES, Role
from ..core.utils.errors import SetupError

_ROLES: dict[str, Role] = {"P": "context", "D": "generation", "M": "mixed"}
_PARALLELISM = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size"}
_EXAMPLES = "Write it like 1P1D, 2M, 2P:tp4+1D:tp8 or 1M:max_num_tokens=64."


@dataclass(frozen=True)
class FleetSpec:
    name: str  # as it was written
    sets: tuple[str, ...]  # what it means, as `--set` takes it


def parse_fleets(text: str) -> list[FleetSpec]:
    """Fleets with commas between them."""
    specs = [parse_fleet(name) for name in _split(text, ",") if name]
    if not specs:
        raise SetupError(f"--fleets names no fleet. {_EXAMPLES}")
    names = [spec.name for spec in specs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SetupError(f"--fleets names {repeated} twice.")
    return specs


def parse_fleet(name: str) -> FleetSpec:
    """Groups of workers joined by `+`. A group's options, each after a colon, are its own."""
    name = name.strip()
    counts: dict[Role, int] = {}
    sets = []
    for group in re.split(r"\+(?=\s*\d+[PDMpdm])", name):
        workers, *options = _split(group, ":")
        if not re.fullmatch(r"(\d+[PDM])+", workers.upper()):
            raise SetupError(f"Cannot read {workers!r} in the fleet {name!r}. {_EXAMPLES}")
        settings = [pair for option in options for pair in _settings(option, name)]
        for count, letter in re.findall(r"(\d+)(\w)", workers.upper()):
            role = _ROLES[letter]
            if role in counts:
                raise SetupError(f"The fleet {name} has {letter} twice. Commas separate fleets.")
            counts[role] = int(count)
            sets += [f"{role}_servers.{pair}" for pair in settings]
    if not counts.get("mixed") and not (counts.get("context") and counts.get("generation")):
        raise SetupError(f"The fleet {name} cannot serve: it needs both a P and a D, or an M.")
    sets += [f"{role}_servers.num_instances={counts.get(role, 0)}" for role in ROLES]
    return FleetSpec(name, tuple(sets))


def _split(text: str, separator: str) -> list[str]:
    """Not inside brackets, since a setting's value may be a list or a mapping."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _settings(option: str, name: str) -> list[str]:
    if "=" in option:
        return [option]
    if not re.fullmatch(r"([tp]p\d+)+", option.lower()):
        raise SetupError(f"{option!r} in the fleet {name} is not tpN, ppN or PATH=VALUE.")
    return [f"{_PARALLELISM[kind]}={n}" for kind, n in re.findall(r"(\wp)(\d+)", option.lower())]
