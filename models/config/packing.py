"""How a checkpoint that was published quantized packs its matrices."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...core.utils.errors import SetupError

GROUP_UNIT = 32
"""Columns that share a scale come in multiples of this, unless a whole row does, or it is NVFP4."""

Method = Literal["fp8", "awq", "gptq", "gptq_v2", "int4", "int8", "mxfp4", "nvfp4", "gguf"]

_SUPPORTED = (
    "FP8 (fp8, fbgemm_fp8, compressed-tensors, modelopt), NVFP4 (compressed-tensors, modelopt), "
    "MXFP4 (mxfp4, compressed-tensors), int8 (compressed-tensors), and int4 (awq, gptq, "
    "compressed-tensors)"
)


@dataclass(frozen=True)
class Packing:
    method: Method
    group_size: int = 0  # columns that share a scale; 0 is all
    block_rows: int = 1  # rows that share the scale of a group
    is_reordered: bool = False  # a group's columns are not neighbours
    stated_bits: float = field(default=0, repr=False, compare=False)  # a GGUF file mixes types

    @property
    def bits_per_weight(self) -> float:
        """With the scales, roughly."""
        return self.stated_bits or {"fp8": 8, "int8": 8, "nvfp4": 4.5}.get(self.method, 4.25)

    def check_settings(self, quantization: str | None = None, tensor_size: int = 1) -> None:
        if quantization:
            raise SetupError(
                f"quantization is {quantization}, but the checkpoint is quantized already, with "
                f"{self.method}. Leave quantization unset."
            )
        if self.is_reordered and tensor_size > 1:
            raise SetupError(
                f"tensor_parallel_size is {tensor_size}, but the checkpoint is quantized with "
                "desc_act, which scatters each group's inputs. Only 1 would do."
            )


_MXFP4, _NVFP4 = Packing("mxfp4", 32), Packing("nvfp4", 16)


def read_packing(model: str, config_json: dict[str, Any]) -> Packing | None:
    text = config_json.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    if not (given := config_json.get("quantization_config") or nested):
        return None
    try:
        method = "modelopt" if _is_modelopt(given) else str(given.get("quant_method")).lower()
        if method not in _READERS:
            raise _Unsupported("quant_method", method)
        packing = _READERS[method](given)
        is_uneven = packing.group_size % GROUP_UNIT and packing != _NVFP4
        if packing.group_size < 0 or is_uneven or packing.block_rows < 1:
            size = f"{packing.block_rows} x {packing.group_size}"
            hint = f"and not a multiple of {GROUP_UNIT} columns"
            raise _Unsupported("group of weights with one scale", f"{size}, {hint}")
    except _Unsupported as error:
        key, value = error.args
        raise SetupError(
            f"{model} is quantized in an unsupported way: its {key} is {value}. Supported: "
            f"{_SUPPORTED}."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"quantization_config of {model} is not valid: {error!r}") from None
    return packing


class _Unsupported(Exception):
    """Its arguments are a key and its value."""


def _expect(given: dict[str, Any], key: str, *allowed: object) -> Any:
    """The key's value, which must be among `allowed`. The first of those is its default."""
    value = allowed[0] if given.get(key) is None else given[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _Unsupported(key, value)
    return value


def _in_blocks(block: list[int] | None) -> Packing:
    rows, columns = block or (1, 0)
    return Packing("fp8", int(columns), int(rows))


def _fp8(given: dict[str, Any]) -> Packing:
    _expect(given, "fmt", "e4m3", "float8_e4m3fn")
    return _in_blocks(given.get("weight_block_size"))


def _compressed_tensors(given: dict[str, Any]) -> Packing:
    formats = ("float", "naive", "int", "pack", "nvfp4-pack", "mxfp4-pack")
    own_format = _expect(given, "format", *(f"{each}-quantized" for each in formats))
    _expect(given.get("sparsity_config") or {}, "format", "dense")
    _expect(given, "transform_config", {})
    groups = [group["weights"] for group in given["config_groups"].values()]
    packings = {_compressed_group(weights, own_format == "pack-quantized") for weights in groups}
    if len(packings) != 1:
        raise _Unsupported("number of weight schemes", len(packings))
    return packings.pop()


def _compressed_group(weights: dict[str, Any], is_packed: bool) -> Packing:
    _expect(weights, "dynamic", False)
    is_int = _expect(weights, "type", *(["int"] if is_packed else ["int", "float"])) == "int"
    bits = _expect(weights, "num_bits", *([8] if is_int and not is_packed else [8, 4]))
    if not (is_int and bits == 4):
        _expect(weights, "symmetric", True)
    if is_int:
        is_grouped = _expect(weights, "strategy", "tensor", "channel", "group") == "group"
        size = int(weights["group_size"]) if is_grouped else 0
        is_reordered = is_grouped and weights.get("actorder") in ("group", "dynamic", True)
        return Packing("int4" if bits == 4 else "int8", size, is_reordered=is_reordered)
    if bits == 4:
        return _NVFP4 if _expect(weights, "group_size", 16, 32) == 16 else _MXFP4
    is_blocked = _expect(weights, "strategy", "tensor", "channel", "block") == "block"
    return _in_blocks(weights["block_structure"] if is_blocked else None)


def _is_modelopt(given: dict[str, Any]) -> bool:
    """Its older exports have no quant_method."""
    return (given.get("producer") or {}).get("name") == "modelopt"


def _modelopt(given: dict[str, Any]) -> Packing:
    given = given.get("quantization") or given  # as hf_quant_config.json has it
    kinds = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")
    if _expect({"quant_algo": str(given.get("quant_algo"))}, "quant_algo", *kinds) in kinds[:2]:
        return _in_blocks(None)
    _expect(given, "group_size", _NVFP4.group_size)
    return _NVFP4


def _group_size(given: dict[str, Any]) -> int:
    size = int(given.get("group_size", 128))
    return 0 if size == -1 else size


def _awq(given: dict[str, Any]) -> Packing:
    _expect(given, "bits", 4)
    _expect(given, "zero_point", True)
    for key in ("version", "format"):
        _expect(given, key, "gemm")
    if "llm" in str(given.get("backend")):  # llm-awq has another order
        raise _Unsupported("backend", given["backend"])
    return Packing("awq", _group_size(given))


def _gptq(given: dict[str, Any]) -> Packing:
    _expect(given, "bits", 4)
    _expect(given, "pack_dtype", "int32")
    _expect(given, "is_marlin_format", False)
    if any(overrides for overrides in (given.get("dynamic") or {}).values()):
        raise _Unsupported("dynamic", "set for some modules")  # but leaving some out is fine
    formats = [_expect(given, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
    method, size = "gptq_v2" if "gptq_v2" in formats else "gptq", _group_size(given)
    is_reordered = given.get("desc_act") and size and not given.get("static_groups")
    return Packing(method, size, is_reordered=bool(is_reordered))


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gguf": lambda given: Packing("gguf", 256, stated_bits=float(given["bits_per_weight"])),
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda given: _MXFP4,
}
