"""Which encoder a model has."""

import importlib.util

from ...core.utils.errors import INSTALL_MEDIA_EXTRA, SetupError
from ..config.checkpoint import Checkpoint
from ..config.parsing import read_config
from ..layers.decoder import Decoder
from ..layers.model import Model
from .encoder import Encoder
from .images import PatchTower, TileTower
from .sequences import SpeechEncoder, TextEncoder

_KINDS: dict[str, type[Encoder]] = {
    "idefics3": TileTower,
    "qwen2_vl": PatchTower,
    "t5": TextEncoder,
    "whisper": SpeechEncoder,
}


def open_encoder(checkpoint: Checkpoint, model: Model) -> Encoder | None:
    """The model's encoder, if any. Its weights are read on first use."""
    if not isinstance(model, Decoder) or not model.config.encoder_weights:
        return None
    if model.config.cross is None and importlib.util.find_spec("PIL") is None:
        raise SetupError(
            f"{checkpoint.name} takes images, which need Pillow. {INSTALL_MEDIA_EXTRA}"
        )
    hf = read_config(checkpoint)
    return _KINDS[hf.model_type](checkpoint, hf, model)
