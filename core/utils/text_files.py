"""The encoding of a text file that a user has saved."""

import math

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # the last fits any bytes


def detect_encoding(data: bytes) -> str:
    """That of its byte-order mark, whatever bytes follow, or else the first that fits."""
    return from_bytes(
        identify_sig_or_bom(data)[1] or data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,  # by score, short UTF-8 is often misread
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,  # `charset=latin-1` in a prompt says nothing about the file
    )[0].encoding
