"""Choosing the files that `REPO:QUANT` names, among the many that a GGUF repository has."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ....core.utils.errors import SetupError
from ..hub import Repo
from .header import parts_of, stem_of

_WITH_QUANT = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")


def split_quant(model: Repo) -> tuple[Repo, str] | None:
    match = _WITH_QUANT.fullmatch(model.name)
    return match and (model._replace(name=match[1]), match[2])


def cached_parts(repo: Repo, quant: str) -> list[Path] | None:
    """The copy that an earlier start downloaded. Using it needs no network."""
    if (snapshot := repo.cached_snapshot()) is None:
        return None
    found = _matching((str(x.relative_to(snapshot)) for x in snapshot.rglob("*.gguf")), quant)
    paths = [snapshot / part for file in found for part in parts_of(file)]
    return paths if len(found) == 1 and all(map(Path.is_file, paths)) else None


def list_parts(repo: Repo, quant: str) -> list[str]:
    files = repo.list_files()
    if len(found := _matching(files, quant)) == 1:
        return parts_of(found[0])
    if not (choices := found or _matching(files, "")):
        raise SetupError(f"{repo.name} has no GGUF files, so leave out :{quant}.")
    names = ", ".join(PurePosixPath(stem_of(file)).name for file in choices)
    count = "several GGUF files whose names end" if found else "no GGUF file whose name ends"
    raise SetupError(f"{repo.name} has {count} in {quant}. It has {names}.")


def _matching(files: Iterable[str], quant: str) -> list[str]:
    """The first part of each model whose name ends so. A vision tower's file is not a model."""
    ending = re.compile(rf"(^|[-._/]){re.escape(stem_of(quant))}$" if quant else "", re.IGNORECASE)
    models = {parts_of(file)[0] for file in files if file.endswith(".gguf")}
    return sorted(x for x in models if ending.search(stem_of(x)) and "mmproj" not in x.lower())
