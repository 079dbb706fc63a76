"""Exits with 1 if a model loads and then differs from transformers, or is refused too late."""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from report import Targets, describe_machine

from .trial import MODEL_TYPES, Outcome, try_type

_PAGE = Path(__file__).parents[2] / "docs" / "model-types.md"
_INTRODUCTION = """# Model types

This page says what splitserve does with each decoder's `model_type` in transformers {version},
with or without a vision tower. [Models](models.md) explains the two ways to run one.
`make model-types` writes this page.

Each type was tried as a tiny random checkpoint, derived from its default config, or else by that
config alone. Those that run gave transformers' float32 log-probs for text within 0.001, with
chunked prompts in one batch. A published checkpoint may use options that the default config does
not, and is checked for those at start-up.
"""
_TITLES = {
    "native": "Native",
    "transformers": "Through transformers",
    "refused": "Refused by their config, before any download",
    "refused late": "Refused once their weights are read",
    "differs": "Different from transformers",
    "not tried": "Not tried, since no tiny checkpoint could be made",
}
_PARTICULARS = {
    r"^{} wraps .* not supported: it": "its wrapper",
    r"^The text_config of .*|.* inside a wrapper.*": "its wrapper's text model is not native",
    r"^{} has": "it has",
    r"its keys have \d+ .*": "its keys and values differ in size",
    r"(?<=architecture), \w+| for {}$": "",
}


def _cause(model_type: str, refusal: str) -> str:
    """Without what only one type's message has, so that like ones share a row."""
    cause = refusal.rpartition("through transformers: ")[2].split(". ")[0].rstrip(".")
    for pattern, general in _PARTICULARS.items():
        cause = re.sub(pattern.format(model_type), general, cause)
    return f"{cause[0].upper()}{cause[1:]}."


def write_page(outcomes: dict[str, Outcome]) -> None:
    parts = [_INTRODUCTION.format(version=transformers.__version__)]
    for kind, title in _TITLES.items():
        rows = defaultdict[str, list[str]](list)
        for name, outcome in outcomes.items():
            if outcome.kind == kind:
                rows[_cause(name, outcome.detail) if "refused" in kind else ""].append(f"`{name}`")
        if rows:
            parts.append(f"## {title} ({sum(map(len, rows.values()))})\n")
        if "" in rows:
            parts.append(", ".join(rows[""]) + "\n")
        elif rows:
            lines = (f"| {cause} | {', '.join(names)} |\n" for cause, names in sorted(rows.items()))
            parts.append("| Cause | `model_type` |\n|---|---|\n" + "".join(lines))
    _PAGE.write_text("\n".join(parts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="with none it tries all, and rewrites the docs")
    chosen, targets, outcomes = parser.parse_args().types, Targets(), dict[str, Outcome]()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    print(describe_machine())
    for name in chosen or MODEL_TYPES:
        outcomes[name] = outcome = try_type(name)
        print(f"{name:<32}{outcome.kind:<14}{outcome.detail[-150:]}", flush=True)
    for kind in ("differs", "refused late"):
        count = sum(outcome.kind == kind for outcome in outcomes.values())
        targets.at_most(_TITLES[kind], count, 0, "types")
    if not chosen:
        write_page(outcomes)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
