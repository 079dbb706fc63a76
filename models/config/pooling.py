"""How sentence-transformers' files say that a checkpoint makes embeddings."""

import json

from splitserve.v1.inference_pb2 import POOLING_LAST, POOLING_MEAN, Pooling

from ...core.utils.errors import SetupError, first_line
from .checkpoint import Checkpoint

_MODES = {"lasttoken": POOLING_LAST, "mean": POOLING_MEAN, "mean_tokens": POOLING_MEAN}
_MODULES = ("Transformer", "Pooling", "Normalize")
_FLAG = "pooling_mode_"


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    """Raises a `SetupError` if its embeddings take a step that we lack."""
    if not (file := checkpoint.folder / "modules.json").is_file():
        return POOLING_LAST
    try:
        paths = {str(each["type"]): each["path"] for each in json.loads(file.read_bytes())}
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot read modules.json: {first_line(error)}") from None
    _check_text_is_unchanged(checkpoint)
    pooling = POOLING_LAST
    for module, path in paths.items():
        kind = module.rpartition(".")[2]
        if kind not in _MODULES or not module.startswith("sentence_transformers."):
            raise SetupError(f"modules.json has a {module:.200}, which is not supported.")
        if kind == "Pooling":
            pooling = _read_mode(checkpoint, f"{path}/config.json")
    return pooling


def _read_mode(checkpoint: Checkpoint, file: str) -> Pooling:
    """Older versions have a flag for each mode, of which the mean's is on unless it is stated."""
    config = checkpoint.read_json(file)
    flags = {f"{_FLAG}mean_tokens": True} | config
    modes = config.get("pooling_mode") or [
        key.removeprefix(_FLAG) for key, is_on in flags.items() if key.startswith(_FLAG) and is_on
    ]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise SetupError(f"{file} pools by {mode or 'nothing':.200}, which is not supported.")
    return _MODES[mode]


def _check_text_is_unchanged(checkpoint: Checkpoint) -> None:
    if checkpoint.read_json_if_any(file := "sentence_bert_config.json").get("do_lower_case"):
        raise SetupError(f"{file} sets do_lower_case, which is not supported.")
    config = checkpoint.read_json_if_any(file := "config_sentence_transformers.json")
    if (config.get("prompts") or {}).get(config.get("default_prompt_name")):
        raise SetupError(f"{file} sets default_prompt_name, which is not supported.")
