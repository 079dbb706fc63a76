"""Which encoder a model has."""

from ..config.checkpoint import Checkpoint
from ..config.parsing import read_config
from ..layers.decoder import Decoder
from ..layers.model import Model
from .encoder import Encoder
from .sequences import SpeechEncoder, TextEncoder
from .towers import gemma, idefics, kimi, mistral, qwen

_KINDS: dict[str, type[Encoder]] = {
    "gemma3": gemma.Gemma3Tower,
    "gemma4": gemma.Gemma4Tower,
    "idefics3": idefics.TileTower,
    "kimi_k25": kimi.KimiTower,
    "mistral3": mistral.PixtralTower,
    **dict.fromkeys(qwen.MODULES, qwen.QwenTower),
    "t5": TextEncoder,
    "whisper": SpeechEncoder,
}


def open_encoder(checkpoint: Checkpoint, model: Model) -> Encoder | None:
    """The model's encoder, if any. Its weights are read on first use."""
    if not isinstance(model, Decoder) or not model.config.encoder_weights:
        return None
    hf = read_config(checkpoint)
    return _KINDS[hf.model_type](checkpoint, hf, model)
