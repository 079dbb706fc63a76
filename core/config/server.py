"""The sections that routers and workers both have: LoRA, media, TLS and tracing."""

from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from ..utils.network import collector_url
from .fields import CacheBytes, Seconds, Section, Strings

MAX_MEDIA = 256


def _check_collector(endpoint: str) -> str:
    collector_url(endpoint)
    return endpoint


class LoraConfig(Section):
    lora_dir: Strings = ()
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] = 64
    max_loras: Annotated[int, Field(ge=1, le=256)] = 8
    max_cpu_loras: Annotated[int, Field(ge=1, le=1024)] = 64
    host_cache_size: Annotated[CacheBytes, Field(ge=1)] = ByteSize(2 << 30)
    allow_other_base: bool = False


class MediaConfig(Section):
    allowed_hosts: Strings = ()
    fetch_timeout_s: Seconds = 10
    max_images: Annotated[int, Field(ge=0, le=MAX_MEDIA)] = 16  # with 0, no tower is loaded
    max_image_pixels: Annotated[int, Field(ge=1, le=89_000_000)] = 64_000_000  # as Pillow allows
    longest_edge: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    max_audio_s: Annotated[Seconds, Field(le=36_000)] = 1800
    cache_size: CacheBytes = ByteSize(256 << 20)


class _Certificate(Section):
    cert_file: str | None = None
    key_file: str | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file go together")
        return self


class RouterTls(_Certificate):
    """TLS between clients and the router."""

    client_ca_file: str | None = None

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.client_ca_file is not None and self.cert_file is None:
            raise ValueError("client_ca_file needs cert_file and key_file")
        return self


class ClusterTls(_Certificate):
    """TLS between the router and the workers, and among the workers."""

    ca_file: str | None = None
    mutual: bool = True
    server_name: str | None = None
    trusted_fabric: bool = False

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.ca_file is None and self.model_fields_set:
            raise ValueError("it needs ca_file, to check workers' certificates against")
        if self.ca_file is not None and self.mutual and self.cert_file is None:
            raise ValueError("it needs cert_file and key_file, unless mutual is false")
        return self


class OtlpConfig(Section):
    otlp_traces_endpoint: Annotated[str, AfterValidator(_check_collector)] | None = None
