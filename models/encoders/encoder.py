"""What all encoders share: a module whose weights are read when it is first needed."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo

from ...core.config.server import MediaConfig
from ...core.utils.errors import SetupError, first_line
from ...core.utils.heap import return_free_heap
from ...kernels.cpu.backend import CpuKernels
from ...kernels.interface import activation_dtype
from ...kernels.memory import if_gpu_is_full
from ...kernels.streams import SideStream
from ..config.checkpoint import Checkpoint
from ..config.hf_config import HfConfig
from ..layers.decoder import Decoder
from ..loader.load import digest_encoder, open_weights
from ..weights.reader import Weights
from ..weights.unused_tensors import T5_COPIES, refuse_unused
from .cpu_layers import CpuLayers


class Encoder:
    """The base of all encoders. Only one thread at a time may use one."""

    info: MediaInfo

    def __init__(self, checkpoint: Checkpoint, hf: HfConfig, decoder: Decoder) -> None:
        self._checkpoint, self._hf, self._config = checkpoint, hf, decoder.config
        self._digest = decoder.encoder_digest
        kernels = decoder.kernels
        self._device, self._dtype = kernels.device, activation_dtype(kernels, decoder.dtype)
        self._cpu = CpuLayers(kernels, decoder.dtype) if isinstance(kernels, CpuKernels) else None
        self._stream = SideStream(self._device, is_for_copies=False)
        self._max_rows = decoder.max_seq_len - 1
        self._module: nn.Module | None = None
        try:
            self.info = self._describe()
        except (KeyError, OSError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            if not self._config.cross:
                problem += ". To serve only text, set media_config.max_images to 0."
            raise SetupError(f"Cannot read what {checkpoint.name} takes. {problem}") from None

    def load(self) -> nn.Module:
        if self._module is None:
            from transformers.initialization import no_init_weights

            weights, name = open_weights(self._checkpoint, self._config), self._checkpoint.name
            if digest_encoder(self._checkpoint, self._config, weights) != self._digest:
                raise SetupError(f"The files of {name} have changed since the worker started.")
            with no_init_weights():
                module = self._build().eval().requires_grad_(False)
            self._fill(module, weights)
            with if_gpu_is_full("loading the encoder"):
                for parameter in module.parameters():  # tables of angles stay float32
                    parameter.data = parameter.data.to(self._dtype)
                self._module = module.to(self._device)
            if self._cpu is not None:
                self._cpu.replace_layers(module)
                return_free_heap()
        return self._module

    def encode(self, media: Media) -> NDArray[np.float32]:
        """Encode valid media into `[position, hidden size]`."""
        module = self.load()
        try:
            with torch.inference_mode(), self._stream.synchronized():
                return self._encode(module, media).float().cpu().numpy().copy()
        finally:
            if self._cpu is not None:
                self._cpu.free_memory()

    def warm_up(self, config: MediaConfig) -> None:
        """Encode the largest input that is allowed. Its memory then stays in torch's cache."""
        hint = "Lower max_seq_len or, for images, media_config.longest_edge."
        with if_gpu_is_full("encoding the largest input", hint):
            self.encode(self._largest_input(config))

    def _fill(self, module: nn.Module, weights: Weights) -> None:
        own = {name for name in weights.names() if name.startswith(self._config.encoder_weights)}
        names = {self._module_name(name): name for name in own}
        weights.used.clear()  # the digest has gone through them all
        for key, tensor in module.state_dict().items():
            tensor.copy_(self._read(weights, names, key, tensor.shape))
        refuse_unused(weights, own - weights.used - set(T5_COPIES))

    def _read(self, weights: Weights, names: dict[str, str], key: str, shape: Size) -> Tensor:
        """`names` has the encoder's stored names, by their `_module_name`."""
        return weights.read(names.get(self._module_name(key), key), *shape)

    def _floats(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=self._dtype, device=self._device)

    def _describe(self) -> MediaInfo:
        raise NotImplementedError

    def _build(self) -> nn.Module:
        raise NotImplementedError

    def _largest_input(self, config: MediaConfig) -> Media:
        raise NotImplementedError

    def _module_name(self, name: str) -> str:
        """The one spelling of a weight's name, whether that is stored or the module's own."""
        return name.removeprefix(self._config.encoder_weights[0])

    def _encode(self, module: Any, media: Media) -> Tensor:
        raise NotImplementedError
