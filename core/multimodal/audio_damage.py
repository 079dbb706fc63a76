"""Decoding an audio track, and measuring how much of it is missing.

FFmpeg skips damage and stops at a truncation, mostly with no error, and each format shows that
differently. Where a recorder may pause, a gap in time counts only if bytes are missing too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from . import containers

_MAX_LOST_S = 0.1  # less than a syllable, and more than encoders add or drop at the ends
_JITTER_S = 0.005  # in timestamps
_MAX_FRAMING_BYTES = 300  # between two packets in Matroska
_MAX_FRAME_BYTES = 8192  # cover art may pass for frames, of which the last overruns it
_PLACEHOLDER_BYTES = 10**9  # a header that was written before its length was known says more


def track_of(file: Any, data: bytes) -> "Track":
    """The first audio track of a file that PyAV has opened from `data`."""
    kinds: dict[str, type[Track]] = {"ogg": _Ogg, "matroska": _Matroska, "mov": _Mp4}
    kinds |= dict.fromkeys(["mp3", "aac", "amr"], _Frames)
    kinds |= dict.fromkeys(["wav", "w64", "caf"], _Chunks)
    return kinds.get(file.format.name.partition(",")[0], Track)(file, data)


class Track:
    """The base class, used as it is for formats that state their length and have no gaps."""

    def __init__(self, file: Any, data: bytes) -> None:
        self._file, self._data, self._stream = file, data, file.streams.audio[0]
        self._kept_s = self._bad_s = self._gaps_s = self._end_s = 0.0
        self._kept_bytes = 0
        self._has_failed = False
        if self._stream.codec_context and self._stream.codec_context.name == "flac":
            self._stream.codec_context.options = {"err_detect": "crccheck+explode"}

    def frames(self) -> Iterator[Any]:
        from av.error import FFmpegError

        try:
            for packet in self._packets():
                frames = None
                with contextlib.suppress(FFmpegError):
                    frames = packet.decode()
                if packet.size:
                    self._count(packet, frames)
                yield from frames or ()
        except FFmpegError:
            self._has_failed = True

    def loss(self) -> str:
        """Describes how much audio is missing, or is empty. Call it after `frames`."""
        if (lost_s := self._lost_s()) > _MAX_LOST_S:
            return f"{lost_s:.1f} s of its {self._kept_s + lost_s:.1f} s of sound are lost"
        if self._has_failed or self._is_broken():
            return f"only {self._kept_s:.1f} s of its sound can be read, and the rest is lost"
        return ""

    def _packets(self) -> Iterator[Any]:
        return self._file.demux(self._stream)

    def _count(self, packet: Any, frames: list[Any] | None) -> None:
        """Account for one packet. `frames` is None if it could not be decoded."""
        seconds = float((packet.duration or 0) * packet.time_base)
        if frames is None:
            self._bad_s += seconds
        else:  # some of a packet's sound may be the encoder's delay, which the decoder drops
            seconds = max(seconds, sum(frame.samples / frame.rate for frame in frames))
            self._kept_s += seconds
            self._kept_bytes += packet.size
        start_s = self._end_s if packet.pts is None else float(packet.pts * packet.time_base)
        if start_s - self._end_s > _JITTER_S and self._is_gap_a_loss():
            self._gaps_s += start_s - self._end_s
        self._end_s = start_s + seconds

    def _is_gap_a_loss(self) -> bool:
        return self._end_s > 0  # a stream may start at any time

    def _lost_s(self) -> float:
        stated_s = self._stated_s()
        if self._kept_s + _MAX_LOST_S < stated_s < self._seconds_of(_PLACEHOLDER_BYTES):
            return stated_s - self._kept_s
        return self._skipped_s()

    def _stated_s(self) -> float:
        return float((self._stream.duration or 0) * self._stream.time_base)

    def _skipped_s(self) -> float:
        return self._bad_s + self._gaps_s

    def _is_broken(self) -> bool:
        """Whether audio is missing, although the amount is unknown."""
        return False

    def _seconds_of(self, size_bytes: int) -> float:
        return size_bytes * self._kept_s / max(1, self._kept_bytes)


class _Chunks(Track):
    """WAV, W64 and CAF, whose stated length FFmpeg trims to the size of the file."""

    def _stated_s(self) -> float:
        missing_bytes = max(0, containers.end_of_samples(self._data) - len(self._data))
        return self._kept_s + self._bad_s + self._seconds_of(missing_bytes)


class _Frames(Track):
    """MP3, AAC and AMR, with no timestamps. Bytes between good frames are a tag or lost audio."""

    _position = _good_until = _tag_until = _junk_bytes = 0
    _header_s = 0.0
    _is_cut = False

    def _count(self, packet: Any, frames: list[Any] | None) -> None:
        data = bytes(packet).lstrip(b"\0")  # as MP3's decoder does
        super()._count(packet, frames if data else None)
        start = self._data.index(data[:7], self._position)  # `pos` leaves out what was skipped
        self._position, kind = start + len(data), self._file.format.name
        # An MP3 that ends within a frame is usual: taggers and stream recorders leave them so.
        is_short = containers.is_adts_cut(data) if kind == "aac" else kind == "amr" and not frames
        self._is_cut = is_short and start == self._good_until
        if not frames or not data:
            return
        if kind == "mp3" and not self._good_until:
            num_frames = containers.stated_mp3_frames(self._data[:start])
            self._header_s = float(num_frames * (packet.duration or 0) * packet.time_base)
        if self._tag_until < (since := self._good_until) < start:
            # The start of the frame is searched too, since it may be that of a joined file.
            tag_until = containers.end_of_tag(self._data, since, start + 40)
            self._junk_bytes += start - since if tag_until is None else 0
            self._tag_until = 0 if tag_until is None else tag_until + _MAX_FRAME_BYTES
        self._good_until = self._position

    def _stated_s(self) -> float:
        return self._header_s  # FFmpeg's may be a guess by the bit rate

    def _skipped_s(self) -> float:
        return self._seconds_of(self._junk_bytes)

    def _is_broken(self) -> bool:
        return self._is_cut


class _Ogg(Track):
    def __init__(self, file: Any, data: bytes) -> None:
        super().__init__(file, data)
        self._is_damaged = containers.is_ogg_damaged(data)

    def _is_gap_a_loss(self) -> bool:
        return self._is_damaged and super()._is_gap_a_loss()

    def _lost_s(self) -> float:
        return self._skipped_s()

    def _is_broken(self) -> bool:
        return self._is_damaged


class _Mp4(Track):
    """MP4 has a table of its packets, so none is skipped. An edit list may omit some."""

    def _lost_s(self) -> float:
        if not self._is_broken():
            return self._bad_s
        is_fragmented = b"mvex" in self._data  # then only the fragments that are left have a length
        return 0 if is_fragmented else self._bad_s + max(0, self._stated_s() - self._end_s)

    def _is_broken(self) -> bool:
        return containers.is_mp4_broken(self._data)


class _Matroska(Track):
    """After damage FFmpeg resumes at the next cluster, which leaves bytes in no packet."""

    _position = 0
    _has_skipped = False  # since the last packet of sound

    def _packets(self) -> Iterator[Any]:
        self._position = containers.first_cluster(self._data)
        for packet in self._file.demux():
            if packet.size and packet.pos is not None:
                self._has_skipped |= packet.pos - self._position > _MAX_FRAMING_BYTES
                self._position = max(self._position, packet.pos) + packet.size  # laces share one
            if packet.stream.index == self._stream.index:
                yield packet
                self._has_skipped = False

    def _is_gap_a_loss(self) -> bool:
        return self._has_skipped

    def _lost_s(self) -> float:
        return self._skipped_s() + self._rest_s()

    def _rest_s(self) -> float:
        """The seconds lost at the end. The stated length may be another track's, or a clock's."""
        import av

        data, framed = self._data, self._position + _MAX_FRAMING_BYTES
        is_read = len(data) <= framed or containers.ends_clusters(data, self._position, framed)
        if is_read and not self._is_broken():
            return 0
        if self._file.duration:
            return max(0, self._file.duration / av.time_base - self._end_s)
        return len(data[framed:].rstrip(b"\0")) * self._kept_s / self._position

    def _is_broken(self) -> bool:
        return containers.is_matroska_cut(self._data)
