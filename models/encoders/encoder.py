"""What all encoders share: a module whose weights are read when it is first needed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo

from ...core.errors import SetupError, first_line
from ...kernels.memory import CPU, if_gpu_is_full
from ...kernels.streams import beside_the_engine
from ..checkpoint import Checkpoint
from ..config import DecoderConfig
from ..hf_config import HfConfig
from ..loader import digest_encoder, open_weights
from .threads import Threads


class Site(NamedTuple):
    """Where it computes."""

    device: torch.device
    dtype: torch.dtype
    num_threads: int


class Encoder:
    """For one thread at a time."""

    info: MediaInfo

    def __init__(
        self, checkpoint: Checkpoint, hf: HfConfig, config: DecoderConfig, site: Site, digest: bytes
    ) -> None:
        self._checkpoint, self._hf, self._config, self._digest = checkpoint, hf, config, digest
        self._device = site.device
        self._dtype = torch.float32 if site.device == CPU else site.dtype  # as activations are
        self._threads = Threads(site.num_threads) if site.device == CPU else None
        self._module: nn.Module | None = None
        try:
            self.info = self._describe()
        except (KeyError, OSError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise SetupError(f"Cannot read what {checkpoint.name} takes. {problem}") from None

    def load(self) -> nn.Module:
        if self._module is None:
            from transformers.initialization import no_init_weights

            weights, name = open_weights(self._checkpoint, self._config), self._checkpoint.name
            if digest_encoder(self._checkpoint, self._config, weights) != self._digest:
                raise SetupError(f"The files of {name} have changed since the worker started.")
            with no_init_weights():
                module = self._build().eval().requires_grad_(False)
            for key, tensor in module.state_dict().items():
                tensor.copy_(weights.read(self._stored_name(key), *tensor.shape))
            with if_gpu_is_full("loading the encoder", "Lower free_gpu_memory_fraction."):
                for parameter in module.parameters():  # tables of angles stay float32
                    parameter.data = parameter.data.to(self._dtype)
                self._module = module.to(self._device)
            if self._threads is not None:
                self._threads.take_over(module)
        return self._module

    def encode(self, media: Media) -> NDArray[np.float32]:
        """`[position, hidden size]`, of one that is valid."""
        module = self.load()
        with torch.inference_mode(), beside_the_engine(self._device):
            return self._encode(module, media).float().cpu().numpy()

    def _floats(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=self._dtype, device=self._device)

    def _describe(self) -> MediaInfo:
        raise NotImplementedError

    def _build(self) -> nn.Module:
        raise NotImplementedError

    def _stored_name(self, key: str) -> str:
        return self._config.encoder_weights[0] + key

    def _encode(self, module: Any, media: Media) -> Tensor:
        raise NotImplementedError
