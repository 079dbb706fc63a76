"""How a checkpoint that was published quantized packs its matrices."""

from dataclasses import dataclass
from typing import Any, Literal

from ...core.utils.errors import SetupError

GROUP_UNIT = 32
"""Columns that share a scale come in multiples of this, unless a whole row does."""

_SUPPORTED = "FP8 (fp8, fbgemm_fp8, compressed-tensors) and four bits (awq, gptq)"


@dataclass(frozen=True)
class Packing:
    method: Literal["fp8", "awq", "gptq", "gptq_v2"]
    group_size: int = 0  # columns that share a scale; 0 is all
    block_rows: int = 1  # rows that share the scale of a group
    is_reordered: bool = False  # a group's columns are not neighbours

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


def read_packing(model: str, config_json: dict[str, Any]) -> Packing | None:
    if not (given := config_json.get("quantization_config")):
        return None
    try:
        method = str(given.get("quant_method")).lower()
        if method not in _READERS:
            raise _Unsupported("quant_method", method)
        packing = _READERS[method](given)
        if packing.group_size < 0 or packing.group_size % GROUP_UNIT or packing.block_rows < 1:
            size = f"{packing.block_rows} x {packing.group_size}"
            raise _Unsupported("group of weights with one scale", size)
    except _Unsupported as error:
        key, value = error.args
        raise SetupError(
            f"{model} is quantized in an unsupported way: its {key} is {value}. Supported: "
            f"{_SUPPORTED}, in groups of a multiple of {GROUP_UNIT} columns."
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
    _expect(given, "fmt", "e4m3")
    return _in_blocks(given.get("weight_block_size"))


def _compressed_tensors(given: dict[str, Any]) -> Packing:
    _expect(given, "format", "float-quantized", "naive-quantized")
    _expect(given.get("sparsity_config") or {}, "format", "dense")
    _expect(given, "transform_config", {})
    packings = set[Packing]()
    for group in given["config_groups"].values():
        weights = group["weights"]
        _expect({"type": "int"} | weights, "type", "float")
        _expect(weights, "num_bits", 8)
        _expect(weights, "symmetric", True)
        is_blocked = _expect(weights, "strategy", "tensor", "channel", "block") == "block"
        packings.add(_in_blocks(weights["block_structure"] if is_blocked else None))
    if len(packings) != 1:
        raise _Unsupported("number of block structures", len(packings))
    return packings.pop()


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
    "gptq": _gptq,
}
