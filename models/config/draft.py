"""Whether one checkpoint can draft for another."""

from typing import Any

from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError
from .checkpoint import Checkpoint, find_checkpoint
from .hub import Repo


def find_draft(target: Checkpoint, settings: WorkerSettings) -> Checkpoint | None:
    """The files of `speculative_model`, if there is one."""
    if (name := settings.speculative_config.speculative_model) is None:
        return None
    repo = Repo(name, settings.speculative_config.revision, settings.download_dir)
    draft = find_checkpoint(repo, tensor_size=settings.tensor_parallel_size)
    problem = f"speculative_model {name} has another vocabulary than {target.name}"
    theirs, ours = _vocab_size(draft), _vocab_size(target)
    if theirs != ours:
        raise SetupError(f"{problem}: {theirs} tokens, and not {ours}.")
    theirs, ours = _token_texts(draft), _token_texts(target)
    for token_id in sorted(theirs.keys() & ours.keys()):
        if theirs[token_id] != ours[token_id]:
            spelt = f"{theirs[token_id]!r}, and not {ours[token_id]!r}"
            raise SetupError(f"{problem}: its token {token_id} is {spelt}.")
    return draft


def _vocab_size(checkpoint: Checkpoint) -> Any:
    config = checkpoint.read_json("config.json")
    return (config.get("text_config") or config).get("vocab_size")


def _token_texts(checkpoint: Checkpoint) -> dict[int, str]:
    """Each token's text by its id, but for added tokens, which fine-tuning often renames."""
    vocab, added = checkpoint.vocabulary()
    added_ids = set(added.values())
    return {token_id: text for text, token_id in vocab.items() if token_id not in added_ids}
