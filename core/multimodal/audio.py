"""Decoding an audio file, and cutting its samples into windows that a model can take."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.media_pb2 import Speech

from ..utils.errors import RequestError, importing_media_extra, invalid
from .audio_damage import track_of

Samples = NDArray[np.float32]

_FORMATS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,mp4,matroska,amr"
# A playlist is a format too, and would have FFmpeg open whatever it names.
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_SEARCHED_SHARE = 1 / 6  # of a window, from its end
_PAUSE_S = 0.2
_MIN_KEPT_SHARE = 0.5  # of the channels' energy in their sum. Unrelated ones keep all of it.
_LOUDEST = 2**15  # some programs write floats on the scale of 16-bit samples


def read_audio(data: bytes, param: str, rate: int, max_s: float, limit: str) -> Samples:
    """The file's first track, mixed to mono. `limit` names `max_s` in the error message."""
    with importing_media_extra():
        import av
        from av.error import FFmpegError

    too_long = invalid(param, f"is longer than {max_s:g} s, which is {limit}")
    pieces, count = list[Samples](), 0
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise invalid(param, "has no sound track")
            # It may be only an estimate, or in an AIFF that was written as a stream, a placeholder.
            if (file.duration or 0) / av.time_base > 1.5 * max_s and file.format.name != "aiff":
                raise too_long
            track = track_of(file, data)
            for piece in _resampled(track.frames(), rate):
                pieces.append(piece)
                if (count := count + len(piece)) > max_s * rate:
                    raise too_long
            if count and (loss := track.loss()):
                raise invalid(param, f"is damaged or cut short: {loss}")
    except RequestError:
        raise
    except (FFmpegError, EOFError, OSError, ValueError):
        formats = _FORMATS.replace(",", ", ")
        raise invalid(param, f"is damaged, or is not audio in one of {formats}") from None
    if not count:
        raise invalid(param, "has no sound in it")
    return np.nan_to_num(np.concatenate(pieces), posinf=1, neginf=-1).clip(-_LOUDEST, _LOUDEST)


def _resampled(frames: Any, rate: int) -> Iterator[Samples]:
    """Mono samples at `rate`. A concatenated file may change its rate or channels midway."""
    import av

    for _, run in itertools.groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("fltp", rate=rate, frame_size=rate)  # a second at a time
        for frame in itertools.chain(run, [None]):
            for each in resampler.resample(frame):
                planes: Any = each.planes
                channels = [np.frombuffer(plane, np.float32, each.samples) for plane in planes]
                yield _mixed(np.stack(channels))


def _mixed(channels: Samples) -> Samples:
    """The channels' mean. Channels in opposite phase are flipped first, or they would cancel."""
    wide = np.nan_to_num(channels, posinf=1, neginf=-1).astype(np.float64)
    energies = np.square(wide).sum(axis=1)
    if np.square(wide.sum(axis=0)).sum() < _MIN_KEPT_SHARE * energies.sum():
        signs = np.copysign(1, (wide * wide[energies.argmax()]).sum(axis=1))
        channels = channels * (signs * signs[0]).astype(np.float32)[:, None]
    return channels.mean(axis=0)


def cut_into_windows(samples: Samples, speech: Speech, maximum: int = 0) -> list[Samples]:
    """Each window is cut at the quietest moment near its end, so that few words are split."""
    windows, maximum = [], maximum or speech.window_samples
    searched = int(maximum * _SEARCHED_SHARE)
    pause = min(int(_PAUSE_S * speech.sampling_rate), searched // 2)
    while len(samples) > maximum:
        energy = np.square(samples[maximum - searched : maximum], dtype=np.float64).cumsum()
        end = maximum - searched + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        windows.append(samples[:end])
        samples = samples[end:]
    return [*windows, samples]
