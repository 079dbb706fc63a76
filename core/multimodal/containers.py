"""Checking audio containers for damage that FFmpeg ignores silently."""

import re
import zlib

_ID3V2 = re.compile(rb"ID3[\x02-\x04]\x00[\x00-\xf0]([\x00-\x7f]{4})")
_OTHER_TAG = re.compile(rb"TAG|LYRICSBEGIN|Xing|Info")  # the last two start a joined MP3
_APE = b"APETAGEX"
_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\x0f]|VBRI.{10})(.{4})", re.S)
_W64_DATA = b"data\xf3\xac\xd3\x11\x8c\xd1\x00\xc0\x4f\x8e\xdb\x8a"
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# Cues, tags, a seek head, attachments, chapters, or the start of a joined file
_AFTER_CLUSTERS = re.compile(
    rb"\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74|\x19\x41\xa4\x69|\x10\x43\xa7\x70"
    rb"|\x1a\x45\xdf\xa3"
)
_OGG_PAGE = b"OggS"
_OGG_HEADER_BYTES = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def end_of_samples(data: bytes) -> int:
    """Where the header of a WAV, W64 or CAF file says that its samples end, or else 0."""
    magic = data[:4]
    if magic == b"riff" and (start := data.find(_W64_DATA)) >= 0:
        return start + int.from_bytes(data[start + 16 : start + 24], "little")
    start, width = (8, 8) if magic == b"caff" else (12, 4)
    order = "big" if magic in (b"caff", b"RIFX") else "little"
    while start < len(data):
        body = start + 4 + width
        size = int.from_bytes(data[start + 4 : body], order)
        if data.startswith(b"data", start):
            return body + (int.from_bytes(data[28:36], order) if data[12:16] == b"ds64" else size)
        start = body + size + (size % 2 if width == 4 else 0)
    return 0


def stated_mp3_frames(head: bytes) -> int:
    """The frame count in an MP3's Xing, Info or VBRI header. 0 if it has none."""
    counts = _FRAME_COUNT.findall(head)
    return int.from_bytes(counts[-1]) if counts else 0


def end_of_tag(data: bytes, start: int, end: int) -> int | None:
    """Where a tag ends, if these bytes between two frames have one. It may go on beyond them."""
    if match := _ID3V2.search(data, start, end):
        return match.end() + sum(byte << 7 * (3 - index) for index, byte in enumerate(match[1]))
    if (ape := data.find(_APE, start, end)) >= 0:
        return ape + 32 + int.from_bytes(data[ape + 12 : ape + 16], "little")
    return end if _OTHER_TAG.search(data, start, end) else None


def first_cluster(data: bytes) -> int:
    """Where a Matroska file's packets begin."""
    return max(0, data.find(_CLUSTER))


def ends_clusters(data: bytes, start: int, end: int) -> bool:
    """Whether these bytes of a Matroska file have something that belongs after its packets."""
    return bool(_AFTER_CLUSTERS.search(data, start, end) or end_of_tag(data, start, end))


def is_matroska_cut(data: bytes) -> bool:
    """Whether it is truncated. A file written as a stream has all ones for its segment's size."""
    start = data.find(_SEGMENT) + len(_SEGMENT)
    width = 9 - data[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[start : start + width]) & unknown
    return size != unknown and start + width + size > len(data)


def is_mp4_broken(data: bytes) -> bool:
    """Whether its audio data is truncated, or its chain of boxes ends before that does."""
    start = 0
    while start + 8 <= len(data):
        size, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if size == 1:
            size = int.from_bytes(data[start + 8 : start + 16])
        if size == 0 and kind == b"mdat":  # it runs to the end, wherever that is
            return False
        if size < 8 or start + size > len(data):
            return kind == b"moof" or data.find(b"mdat", start) >= 0
        start += size
    return False


def is_adts_cut(frame: bytes) -> bool:
    """Whether a frame of AAC is shorter than its header says."""
    is_frame = int.from_bytes(frame[:2]) & 0xFFF6 == 0xFFF0
    return is_frame and len(frame) < int.from_bytes(frame[3:6]) >> 5 & 0x1FFF


def is_ogg_damaged(data: bytes) -> bool:
    """Whether a page is cut or fails its checksum. Anything may follow a stream's last page."""
    start, has_ended = data.find(_OGG_PAGE), False
    while 0 <= start < len(data):
        if has_ended and not data.startswith(_OGG_PAGE, start):
            start = data.find(_OGG_PAGE + b"\0\2", start)  # the first page of a joined file
            has_ended = False
            continue
        table = start + _OGG_HEADER_BYTES
        body = table + sum(data[table - 1 : table])
        page = data[start : body + sum(data[table:body])]
        if len(page) < _OGG_HEADER_BYTES or page[22:26] != _ogg_checksum(page):
            return True
        start, has_ended = start + len(page), bool(page[5] & 4)
    return False


def _ogg_checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the bit order reversed, and with no inversions."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return (zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED)
