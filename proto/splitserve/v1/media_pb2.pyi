from splitserve.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResizeRule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESIZE_RULE_UNSPECIFIED: _ClassVar[ResizeRule]
    RESIZE_RULE_SQUARE: _ClassVar[ResizeRule]
    RESIZE_RULE_LONGEST_EDGE: _ClassVar[ResizeRule]
    RESIZE_RULE_TOKEN_BUDGET: _ClassVar[ResizeRule]
    RESIZE_RULE_PADDED: _ClassVar[ResizeRule]
RESIZE_RULE_UNSPECIFIED: ResizeRule
RESIZE_RULE_SQUARE: ResizeRule
RESIZE_RULE_LONGEST_EDGE: ResizeRule
RESIZE_RULE_TOKEN_BUDGET: ResizeRule
RESIZE_RULE_PADDED: ResizeRule

class Media(_message.Message):
    __slots__ = ("data", "url", "samples", "features", "token_ids", "embedding", "grid", "longest_edge")
    DATA_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    url: str
    samples: _tensor_pb2.Tensor
    features: _tensor_pb2.Tensor
    token_ids: _tensor_pb2.Tensor
    embedding: _tensor_pb2.Tensor
    grid: Grid
    longest_edge: int
    def __init__(self, data: _Optional[bytes] = ..., url: _Optional[str] = ..., samples: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., features: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., embedding: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grid: _Optional[_Union[Grid, _Mapping]] = ..., longest_edge: _Optional[int] = ...) -> None: ...

class Grid(_message.Message):
    __slots__ = ("rows", "columns")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class MultimodalInput(_message.Message):
    __slots__ = ("multimodal_hashes", "multimodal_positions", "multimodal_lengths", "grids")
    MULTIMODAL_HASHES_FIELD_NUMBER: _ClassVar[int]
    MULTIMODAL_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    MULTIMODAL_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    multimodal_hashes: _containers.RepeatedScalarFieldContainer[bytes]
    multimodal_positions: _containers.RepeatedScalarFieldContainer[int]
    multimodal_lengths: _containers.RepeatedScalarFieldContainer[int]
    grids: _containers.RepeatedCompositeFieldContainer[Grid]
    def __init__(self, multimodal_hashes: _Optional[_Iterable[bytes]] = ..., multimodal_positions: _Optional[_Iterable[int]] = ..., multimodal_lengths: _Optional[_Iterable[int]] = ..., grids: _Optional[_Iterable[_Union[Grid, _Mapping]]] = ...) -> None: ...

class MropeConfig(_message.Message):
    __slots__ = ("mrope_position_deltas",)
    MROPE_POSITION_DELTAS_FIELD_NUMBER: _ClassVar[int]
    mrope_position_deltas: int
    def __init__(self, mrope_position_deltas: _Optional[int] = ...) -> None: ...

class EncoderOutput(_message.Message):
    __slots__ = ("index", "embedding", "grid")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    index: int
    embedding: _tensor_pb2.Tensor
    grid: Grid
    def __init__(self, index: _Optional[int] = ..., embedding: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grid: _Optional[_Union[Grid, _Mapping]] = ...) -> None: ...

class MediaInfo(_message.Message):
    __slots__ = ("placeholder_id", "tiling", "patching", "text", "speech", "resizing", "decoder_start_ids", "suppressed_ids", "suppressed_first_ids", "num_deepstack", "max_bidirectional_tokens", "image_text")
    PLACEHOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    TILING_FIELD_NUMBER: _ClassVar[int]
    PATCHING_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPEECH_FIELD_NUMBER: _ClassVar[int]
    RESIZING_FIELD_NUMBER: _ClassVar[int]
    DECODER_START_IDS_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_IDS_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_FIRST_IDS_FIELD_NUMBER: _ClassVar[int]
    NUM_DEEPSTACK_FIELD_NUMBER: _ClassVar[int]
    MAX_BIDIRECTIONAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TEXT_FIELD_NUMBER: _ClassVar[int]
    placeholder_id: int
    tiling: Tiling
    patching: Patching
    text: SourceText
    speech: Speech
    resizing: Resizing
    decoder_start_ids: _containers.RepeatedScalarFieldContainer[int]
    suppressed_ids: _containers.RepeatedScalarFieldContainer[int]
    suppressed_first_ids: _containers.RepeatedScalarFieldContainer[int]
    num_deepstack: int
    max_bidirectional_tokens: int
    image_text: ImageText
    def __init__(self, placeholder_id: _Optional[int] = ..., tiling: _Optional[_Union[Tiling, _Mapping]] = ..., patching: _Optional[_Union[Patching, _Mapping]] = ..., text: _Optional[_Union[SourceText, _Mapping]] = ..., speech: _Optional[_Union[Speech, _Mapping]] = ..., resizing: _Optional[_Union[Resizing, _Mapping]] = ..., decoder_start_ids: _Optional[_Iterable[int]] = ..., suppressed_ids: _Optional[_Iterable[int]] = ..., suppressed_first_ids: _Optional[_Iterable[int]] = ..., num_deepstack: _Optional[int] = ..., max_bidirectional_tokens: _Optional[int] = ..., image_text: _Optional[_Union[ImageText, _Mapping]] = ...) -> None: ...

class ImageText(_message.Message):
    __slots__ = ("marker", "before", "placeholder", "after")
    MARKER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    marker: str
    before: str
    placeholder: str
    after: str
    def __init__(self, marker: _Optional[str] = ..., before: _Optional[str] = ..., placeholder: _Optional[str] = ..., after: _Optional[str] = ...) -> None: ...

class Tiling(_message.Message):
    __slots__ = ("longest_edge", "tile_edge", "tokens_per_tile")
    LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
    TILE_EDGE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_TILE_FIELD_NUMBER: _ClassVar[int]
    longest_edge: int
    tile_edge: int
    tokens_per_tile: int
    def __init__(self, longest_edge: _Optional[int] = ..., tile_edge: _Optional[int] = ..., tokens_per_tile: _Optional[int] = ...) -> None: ...

class Patching(_message.Message):
    __slots__ = ("token_edge", "min_pixels", "max_pixels")
    TOKEN_EDGE_FIELD_NUMBER: _ClassVar[int]
    MIN_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    token_edge: int
    min_pixels: int
    max_pixels: int
    def __init__(self, token_edge: _Optional[int] = ..., min_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ...) -> None: ...

class Resizing(_message.Message):
    __slots__ = ("rule", "token_edge", "longest_edge", "patch_edge", "max_patches", "token_budgets", "start_ids", "row_break_ids", "end_ids")
    RULE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_EDGE_FIELD_NUMBER: _ClassVar[int]
    LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
    PATCH_EDGE_FIELD_NUMBER: _ClassVar[int]
    MAX_PATCHES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUDGETS_FIELD_NUMBER: _ClassVar[int]
    START_IDS_FIELD_NUMBER: _ClassVar[int]
    ROW_BREAK_IDS_FIELD_NUMBER: _ClassVar[int]
    END_IDS_FIELD_NUMBER: _ClassVar[int]
    rule: ResizeRule
    token_edge: int
    longest_edge: int
    patch_edge: int
    max_patches: int
    token_budgets: _containers.RepeatedScalarFieldContainer[int]
    start_ids: _containers.RepeatedScalarFieldContainer[int]
    row_break_ids: _containers.RepeatedScalarFieldContainer[int]
    end_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rule: _Optional[_Union[ResizeRule, str]] = ..., token_edge: _Optional[int] = ..., longest_edge: _Optional[int] = ..., patch_edge: _Optional[int] = ..., max_patches: _Optional[int] = ..., token_budgets: _Optional[_Iterable[int]] = ..., start_ids: _Optional[_Iterable[int]] = ..., row_break_ids: _Optional[_Iterable[int]] = ..., end_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SourceText(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Speech(_message.Message):
    __slots__ = ("sampling_rate", "window_samples", "num_mel_bins", "num_frames", "num_positions", "language_ids", "task_ids", "previous_text_id", "language_names", "no_speech_id", "default_language")
    class LanguageIdsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TaskIdsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LanguageNamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SAMPLING_RATE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NUM_MEL_BINS_FIELD_NUMBER: _ClassVar[int]
    NUM_FRAMES_FIELD_NUMBER: _ClassVar[int]
    NUM_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_IDS_FIELD_NUMBER: _ClassVar[int]
    TASK_IDS_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_NAMES_FIELD_NUMBER: _ClassVar[int]
    NO_SPEECH_ID_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    sampling_rate: int
    window_samples: int
    num_mel_bins: int
    num_frames: int
    num_positions: int
    language_ids: _containers.ScalarMap[str, int]
    task_ids: _containers.ScalarMap[str, int]
    previous_text_id: int
    language_names: _containers.ScalarMap[str, str]
    no_speech_id: int
    default_language: str
    def __init__(self, sampling_rate: _Optional[int] = ..., window_samples: _Optional[int] = ..., num_mel_bins: _Optional[int] = ..., num_frames: _Optional[int] = ..., num_positions: _Optional[int] = ..., language_ids: _Optional[_Mapping[str, int]] = ..., task_ids: _Optional[_Mapping[str, int]] = ..., previous_text_id: _Optional[int] = ..., language_names: _Optional[_Mapping[str, str]] = ..., no_speech_id: _Optional[int] = ..., default_language: _Optional[str] = ...) -> None: ...
