"""What happens to one model type: it is native, it runs through transformers, or it is refused."""

import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError, first_line
from splitserve.engine.build import allocate_kv, build_engine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.layers.decoder import Decoder
from splitserve.models.layers.model import Model
from splitserve.models.loader.dry_run import check_runnable
from splitserve.models.loader.load import load_model

from .tiny_config import VOCAB_SIZE, tiny_config

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MODEL_TYPES = sorted({*_CAUSAL, *_WITH_IMAGES} - {"whisper"})  # which is served with its encoder

_PROMPT_LENGTHS, _NUM_NEW_TOKENS = (3, 70), 4  # the second is longer than any window
_SETS = ["max_num_tokens=48", "kv_cache_config.max_tokens=256"]
_TOLERANCE = 1e-3  # of a log-prob
_MOST_WEIGHTS = 100_000_000


class Outcome(NamedTuple):
    kind: Literal["native", "transformers", "refused", "refused late", "differs", "not tried"]
    """It is refused late if that takes its weights."""
    detail: str = ""


def try_type(model_type: str) -> Outcome:
    """With a tiny random checkpoint, or else with its default config and no weights."""
    with tempfile.TemporaryDirectory() as name:
        checkpoint = Checkpoint(model_type, Path(name))
        try:
            oracle = _write_tiny(model_type, checkpoint.folder)
        except Exception as error:  # transformers has no one type for a bad config
            oracle, problem = None, first_line(error)
            try:
                _write_default_config(model_type, checkpoint.folder)
            except Exception:
                return Outcome("not tried", problem)
        try:
            check_runnable(checkpoint)
        except SetupError as error:
            return Outcome("refused", str(error))
        if oracle is None:
            return Outcome("not tried", problem)  # pyright: ignore[reportPossiblyUnboundVariable]
        try:
            model = load_model(find_checkpoint(name), select_kernels("auto", 1), "float32")
        except SetupError as error:
            return Outcome("refused late", str(error).replace(name, model_type))
        if not (error := _largest_error(model, oracle)) <= _TOLERANCE:
            return Outcome("differs", f"by {error:.2g} in a log-prob")
        return Outcome("native" if isinstance(model, Decoder) else "transformers")


def _auto_class(model_type: str) -> Any:
    has_images = model_type in _WITH_IMAGES and not model_type.endswith("_text")
    return (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )


def _write_default_config(model_type: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(model_type)
    config.architectures = [_WITH_IMAGES.get(model_type) or _CAUSAL[model_type]]
    config.save_pretrained(folder)


def _write_tiny(model_type: str, folder: Path) -> Any:
    """Weights this large make attention sharp, so that a wrong key changes the answer."""
    config, auto = tiny_config(model_type), _auto_class(model_type)
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"its tiny config still has {count} weights")
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = auto.from_config(config, dtype=torch.float32, **eager).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # so that a recurrent state lasts
            weight.uniform_(-5, -2)
        else:
            weight += torch.randn_like(weight) * (0.1 if weight.dim() > 1 else 0.3)
    model(input_ids=torch.arange(10, 20)[None], use_cache=False)
    model.save_pretrained(folder)
    return model


def _largest_error(model: Model, oracle: Any) -> float:
    """Of greedy tokens' log-probs, with chunked prompts in one batch."""
    settings = load_settings(sets=_SETS).workers["mixed"]
    engine = build_engine(model, allocate_kv(model, settings), settings)
    prompts = (torch.randint(10, VOCAB_SIZE // 2, (n,)).tolist() for n in _PROMPT_LENGTHS)
    states = [
        RequestState(EngineRequest(p, _NUM_NEW_TOKENS, wants_log_probs=True)) for p in prompts
    ]
    for state in states:
        engine.add_request(state)
    while engine.step():
        pass
    errors = []
    for (sequence,) in (state.sequences for state in states):
        if len(sequence.log_probs) < _NUM_NEW_TOKENS:
            return torch.inf
        logits = oracle(input_ids=torch.tensor([sequence.token_ids[:-1]]), use_cache=False).logits
        theirs = logits[0, -_NUM_NEW_TOKENS:].log_softmax(-1).amax(-1)
        errors.append((theirs - torch.tensor(sequence.log_probs)).abs())
    return float(torch.cat(errors).max())
