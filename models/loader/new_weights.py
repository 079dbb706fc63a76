"""New weights for a decoder, checked and held on the host until they are written."""

import difflib
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ..config.checkpoint import Checkpoint
from ..config.parsing import decoder_config, read_config
from ..layers.decoder import Decoder
from ..layers.model import Model
from ..weights.parameters import Parameters, Value, Vector
from ..weights.reader import STORED_DTYPES, digest_of
from ..weights.unused_tensors import check_all_read
from .load import open_weights


class NewWeights:
    """A staged update. Its methods raise a `SetupError`, and none changes the decoder."""

    def __init__(self, model: Model) -> None:
        self.values: dict[str, Value] = {}
        self._model = model
        self._parameters = model.parameters

    @property
    def is_whole(self) -> bool:
        return self.values.keys() == self._parameters.places.keys()

    def digest(self) -> bytes:
        """The decoder's digest once this update is written."""
        return self._parameters.digest(self.values)

    def add(self, name: str, tensor: Tensor) -> None:
        """Add a tensor as a checkpoint would store it."""
        own_name, dtype = self._check_shape(name, tensor.shape), self._parameters.dtype
        if isinstance(place := self._parameters.places[own_name], Vector) and place.keeps_float32:
            dtype = torch.float32
        if tensor.dtype not in STORED_DTYPES:
            raise SetupError(f"{name} is {_name(tensor.dtype)}, not bfloat16, float16 or float32.")
        elements = tensor.to(dtype, copy=True)  # the file may change before this is written
        if not all(extreme.isfinite() for extreme in elements.aminmax()):
            raise SetupError(f"{name} has NaN or infinite elements, as {_name(dtype)}.")
        earlier = self.values.setdefault(own_name, Value(elements, None, digest_of(tensor)))
        if earlier.elements is not elements and not torch.equal(earlier.elements, elements):
            raise SetupError(
                f"{own_name} is given twice, or as a weight tied to it, and they differ."
            )

    def add_served(self, name: str, value: Value) -> None:
        """Add a weight as a worker with the same config holds it."""
        self.values[self._check_shape(name, value.elements.shape)] = value

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._parameters.check_access()
        assert isinstance(self._model, Decoder)  # any other has just refused
        config, own = decoder_config(checkpoint, read_config(checkpoint)), vars(self._model.config)
        for key, value in vars(config).items():
            if value != own[key]:
                problem = f"its {key} is {value}, and the served model's is {own[key]}"
                raise SetupError(f"{checkpoint.name} is another model: {problem}.")
        weights, parameters = open_weights(checkpoint, config), self._parameters
        for own_name, place in parameters.places.items():
            names = [own_name, *(a for a, name in parameters.aliases.items() if name == own_name)]
            for name in [name for name in names if name in weights] or [own_name]:
                self.add(name, weights.read(name, *place.shape))
        check_all_read(weights, config, range(config.num_layers))

    def _check_shape(self, name: str, shape: Sequence[int]) -> str:
        own_name = find_name(self._parameters, name)
        if tuple(shape) != (own_shape := self._parameters.places[own_name].shape):
            raise SetupError(f"{name} has shape {tuple(shape)}, but the model's has {own_shape}.")
        return own_name


def find_name(parameters: Parameters, name: str) -> str:
    """The name that the decoder keeps this weight under."""
    parameters.check_access()
    own_name = parameters.normalize(name)
    if (own_name := parameters.aliases.get(own_name, own_name)) not in parameters.places:
        nearest = difflib.get_close_matches(name[:200], parameters.places, n=1, cutoff=0)
        raise SetupError(f"The model has no weight {name[:200]!r}. Did you mean {nearest[0]}?")
    return own_name


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
