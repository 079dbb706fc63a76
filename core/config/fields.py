"""The base class of every section of the settings, and the types that sections share."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field


def as_strings(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _unit_needed(max_bytes: int) -> AfterValidator:
    """Refuses a size this small, which must have been meant in a larger unit. 0 is allowed."""

    def check(size: int) -> int:
        if 0 < size <= max_bytes:
            raise ValueError(
                f"{size} bytes hold nothing. Give a unit, as in {size}MiB or {size}GiB"
            )
        return size

    return AfterValidator(check)


Strings = Annotated[tuple[str, ...], BeforeValidator(as_strings)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, le=4_000_000)]  # fits 32 bits as milliseconds
Fraction = Annotated[float, Field(gt=0, le=1)]
Bytes = Annotated[ByteSize, Field(ge=0), _unit_needed(128)]  # too small for any file or line
CacheBytes = Annotated[ByteSize, Field(ge=0), _unit_needed(1024)]  # too small for any entry
TierBytes = Annotated[ByteSize, Field(ge=0)]  # a worker checks that it holds a block


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def with_defaults(self, **values: object) -> Self:
        """A copy that has these values wherever the user has set none."""
        unset = {key: value for key, value in values.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)
