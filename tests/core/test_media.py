"""Files as people have them, URLs, and how images are cut up."""

import asyncio
import contextlib
import functools
import http.server
import io
import re
import struct
import threading
import time
from fractions import Fraction
from types import SimpleNamespace

import av
import media
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from splitserve.core.config.server import MediaConfig
from splitserve.core.multimodal.audio import cut_into_windows, read_audio
from splitserve.core.multimodal.grids import grid_for
from splitserve.core.multimodal.images import read_image
from splitserve.core.multimodal.urls import read_url
from splitserve.core.utils.errors import RequestError
from splitserve.v1.media_pb2 import Media, MediaInfo, Speech

PICTURE = media.picture(48, 32)
GREY = PICTURE.convert("L")
sides = st.integers(2, 400)


def tiff_of_two(**options):
    return media.file_of(PICTURE, "TIFF", save_all=True, append_images=[GREY.reduce(2)], **options)


def turned(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (media.file_of(PICTURE.convert("RGBA")), PICTURE),
        (media.file_of(PICTURE.quantize()), PICTURE),
        (media.file_of(GREY), GREY),
        (media.file_of(GREY.convert("LA")), GREY),
        (media.file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (media.file_of(GREY.convert("1", dither=0)), GREY.convert("1", dither=0)),
        (media.file_of(PICTURE.rotate(90, expand=True), "JPEG", exif=turned(6)), PICTURE),
        (media.file_of(PICTURE.rotate(180), "WEBP", exif=turned(3)), PICTURE),
        (media.file_of(PICTURE.convert("CMYK"), "JPEG"), PICTURE),
        (media.file_of(PICTURE, "JPEG", progressive=True), PICTURE),
        (media.file_of(PICTURE, "GIF", save_all=True, append_images=[GREY]), PICTURE),
        *((media.file_of(PICTURE, kind), PICTURE) for kind in ("BMP", "TIFF", "AVIF")),
        (tiff_of_two(tiffinfo={254: 1}), PICTURE),  # the second is a thumbnail
    ],
    ids=lambda each: "",
)
def test_an_image_is_read_as_a_viewer_shows_it(data, shown):
    image = read_image(data)
    assert (image.mode, image.size) == ("RGB", shown.size)
    assert np.abs(np.asarray(image, float) - np.asarray(shown.convert("RGB"))).mean() < 8


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_pillows(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = media.file_of(PICTURE, kind, exif=exif)
    assert (
        read_image(data).tobytes()
        == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
    )


def test_a_mistyped_tag_does_not_keep_an_image_from_being_turned():
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack(
        "<HHI4sI", 0x011A, 2, 3, b"72", 0
    )
    data = media.file_of(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert read_image(data).size == PICTURE.size[::-1]


def test_what_is_transparent_is_white():
    clear = Image.new("RGBA", (4, 4))
    files = media.file_of(clear), media.file_of(Image.new("P", (4, 4)), transparency=0)
    for data in (*files, media.file_of(clear, "WEBP")):
        assert np.asarray(read_image(data)).min() == 255


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not an image"),
        (tiff_of_two(), "is a TIFF of several pages"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not an image"),
        (media.file_of(PICTURE)[:-200], "is a damaged image"),
        (media.file_of(PICTURE, "JPEG")[:-100], "is a damaged image"),
        (media.file_of(Image.new("1", (3000, 2000)))[:60], r"3000 by 2000 pixels.*\(5000000\)"),
        (media.file_of(Image.new("1", (20000, 10000)))[:60], "max_image_pixels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_is_refused(data, problem):
    with pytest.raises(RequestError, match=problem):
        read_image(data, "media", 5_000_000)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 300), st.binary(max_size=8))
def test_a_damaged_image_is_read_or_refused(kind, at, junk):
    data = media.file_of(PICTURE, kind)
    with contextlib.suppress(RequestError):
        assert read_image(data[:at] + junk + data[at + 4 :], "media", 10**6).mode == "RGB"


@given(sides, sides, st.sampled_from([32, 50, 65, 96]))
def test_tiles_are_those_of_the_processor(width, height, edge):
    size = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 32}}
    theirs = media.Idefics3ImageProcessorPil(**size)(
        [[Image.new("RGB", (width, height))]], return_row_col_info=True
    )
    info = MediaInfo(tiling={"longest_edge": 96, "tile_edge": 32})
    ours = grid_for(width, height, Media(longest_edge=edge), info, "media")
    assert (ours.rows, ours.columns) == (theirs["rows"][0][0] or 1, theirs["cols"][0][0] or 1)


@given(sides, sides, st.sampled_from([56, 100, 300]))
def test_patches_are_those_of_the_processor(width, height, edge):
    size = {"shortest_edge": 56**2, "longest_edge": edge**2}
    theirs = media.Qwen2VLImageProcessorPil(size=size)([Image.new("RGB", (width, height))])
    info = MediaInfo(patching={"token_edge": 28, "min_pixels": 56**2, "max_pixels": 300**2})
    ours = grid_for(width, height, Media(longest_edge=edge), info, "media")
    assert [1, 2 * ours.rows, 2 * ours.columns] == list(theirs["image_grid_thw"][0])


def read(data, max_s=10):
    return read_audio(data, "file", media.RATE, max_s, "the limit")


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 44100, "stereo"),
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_s16le", 48000, "7.1"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("aiff", "pcm_s16be", 22050, "mono"),
        ("flac", "flac", 48000, "stereo"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("webm", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("adts", "aac", 32000, "mono"),
    ],
)
def test_audio_is_read_in_any_common_format_rate_and_layout(kind, codec, rate, layout):
    samples = read(media.sound_file(media.tune(2, rate=rate), kind, codec, rate, layout))
    expected = media.tune(2)
    assert abs(len(samples) - len(expected)) < 0.1 * media.RATE
    ours, theirs = (np.abs(np.fft.rfft(each, 40000)) for each in (samples, expected))
    assert np.abs(ours - theirs).max() < 0.1 * theirs.max()


@pytest.mark.parametrize(
    ("gains", "layout", "mixed"),
    [
        ([1, -1], "stereo", 1),
        ([0.8, -1], "stereo", 0.9),
        ([1, -1, 0, 0, 0.5, -0.5], "5.1", 0.5),
        ([1, 0], "stereo", 0.5),
        ([1, -0.1], "stereo", 0.45),
    ],
)
def test_channels_that_would_cancel_are_put_in_phase(gains, layout, mixed):
    tune = media.tune(2.5)
    samples = read(media.sound_file(np.outer(gains, tune).astype("f"), layout=layout))
    np.testing.assert_allclose(samples, mixed * tune, atol=1e-6)


def test_channels_may_cancel_in_only_a_part_of_a_lossy_file():
    tune = media.tune(4)
    channels = np.stack([tune, np.where(np.arange(len(tune)) < 2 * media.RATE, tune, -tune)])
    samples = read(media.sound_file(channels, "mp3", "mp3", layout="stereo"))
    assert np.corrcoef(samples[: len(tune)], tune)[0, 1] > 0.99


def test_an_mp3_may_be_joined_padded_or_tagged_but_not_largely_damaged():
    mp3 = media.sound_file(media.tune(2), "mp3", "mp3")
    for more, seconds in ((mp3, 4), (bytes(2000), 2), (b"LYRICSBEGIN" + b"la " * 200, 2)):
        assert len(read(mp3 + more)) == pytest.approx(seconds * media.RATE, rel=0.1)
    aac = bytearray(media.sound_file(media.tune(2), "mp4", "aac"))
    aac[500:4500] = np.random.default_rng(0).bytes(4000)
    with pytest.raises(RequestError, match="is damaged"):
        read(bytes(aac))


@functools.cache
def recording(kind, codec, is_stream=False, pause_s=0, video_s=0, **options):
    """20 s over some noise, so that its bytes are spread evenly. A stream cannot seek back."""
    noise = np.random.default_rng(0).normal(0, 0.01, 20 * media.RATE)
    if kind == "amr":  # which PyAV cannot encode: frames of 20 ms
        return b"#!AMR\n" + b"".join(b"\x3c" + noise[i:][:4].tobytes()[:31] for i in range(1000))
    samples, file = (media.tune(20) + noise).astype("f"), io.BytesIO()
    sink = SimpleNamespace(write=file.write) if is_stream else file
    with av.open(sink, "w", format=kind, options=options) as container:
        stream = container.add_stream(codec, rate=media.RATE, layout="mono")
        if codec == "mp3":
            stream.options = {"abr": "1", "b": "48k"}  # frames of many sizes
        if video_s:
            video = container.add_stream("mjpeg", rate=1, width=48, height=32, pix_fmt="yuvj420p")
            for second in range(video_s):
                picture = av.VideoFrame.from_image(PICTURE)
                picture.pts, picture.time_base = second, Fraction(1)
                container.mux(video.encode(picture))
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.rate, frame.pts = media.RATE, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if pause_s and packet.pts * packet.time_base > 10:
                packet.pts = packet.dts = packet.pts + int(pause_s / packet.time_base)
            container.mux(packet)
    return file.getvalue()


FILES = {
    "wav": lambda: recording("wav", "pcm_s16le"),
    "rf64": lambda: recording("wav", "pcm_s16le", rf64="always"),
    "w64": lambda: recording("w64", "pcm_s16le"),
    "aiff": lambda: recording("aiff", "pcm_s16be"),
    "caf": lambda: recording("caf", "pcm_s16le"),
    "alac": lambda: recording("caf", "alac"),
    "au": lambda: recording("au", "pcm_s16be"),
    "flac": lambda: recording("flac", "flac"),
    "mp3": lambda: recording("mp3", "mp3"),
    "aac": lambda: recording("adts", "aac"),
    "amr": lambda: recording("amr", ""),
    "ogg": lambda: recording("ogg", "libopus"),
    "webm": lambda: recording("webm", "libopus"),
    "mp4": lambda: faststart(recording("mp4", "aac")),
    "fragmented mp4": lambda: recording(
        "mp4", "aac", True, movflags="empty_moov", frag_duration="1000000"
    ),
    "streamed wav": lambda: recording("wav", "pcm_s16le", True),
    "streamed au": lambda: recording("au", "pcm_s16be", True),
    "streamed caf": lambda: recording("caf", "pcm_s16le", True),
    "streamed mp3": lambda: recording("mp3", "mp3", True),
    "streamed webm": lambda: recording("webm", "libopus", True),
    "streamed flac": lambda: (flac := FILES["flac"]())[:22] + bytes(4) + flac[26:],
    "streamed aiff": lambda: (aiff := FILES["aiff"]())[:22] + b"\x3f\x80\0\0" + aiff[26:],
    "paused webm": lambda: recording("webm", "libopus", pause_s=3),
    "paused ogg": lambda: recording("ogg", "libopus", pause_s=3),
    "paused mp4": lambda: recording("mp4", "aac", pause_s=3),
    "mkv with a longer video": lambda: recording("matroska", "aac", video_s=25),
}
ART = np.random.default_rng(0).bytes(100_000)
ID3V1 = b"TAG" + b"Title".ljust(125, b"\0")


def faststart(mp4):
    """Its table before its sound, which it has in one chunk."""
    sound, table = mp4.index(b"mdat") - 4, mp4.rindex(b"moov") - 4
    at = mp4.rindex(b"stco") + 12
    offset = (int.from_bytes(mp4[at : at + 4]) + len(mp4) - table).to_bytes(4)
    return mp4[:sound] + mp4[table:at] + offset + mp4[at + 4 :] + mp4[sound:table]


def id3v2():
    picture = b"\0image/jpeg\0\3\0" + ART
    frame = b"APIC" + len(picture).to_bytes(4) + b"\0\0" + picture + bytes(500)
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def seconds_lost(data):
    with pytest.raises(RequestError, match="file is damaged or cut short") as refusal:
        read(data, 60)
    if match := re.search(r"([\d.]+) s of its [\d.]+ s of sound are lost", str(refusal.value)):
        return float(match[1])
    return 20 - float(re.findall(r"only ([\d.]+) s of its sound", str(refusal.value))[0])


def zeroed(data, share, start=0.5):
    at, count = int(start * len(data)), int(share * len(data))
    return data[:at] + bytes(count) + data[at + count :]


@pytest.mark.parametrize("name", FILES)
def test_a_whole_recording_has_lost_nothing(name):
    assert len(read(FILES[name](), 60)) / media.RATE == pytest.approx(20, abs=0.15)


@pytest.mark.parametrize("name", ["mp3", "streamed mp3", "aac", "flac"])
def test_tags_art_padding_and_seams_are_no_loss(name):
    data = FILES[name]()
    ape = b"APETAGEX" + struct.pack("<II16x", 2000, len(ART) + 32)
    for tagged, seconds in (
        (id3v2() + data + ID3V1, 20),
        (data + ape + ART + ape, 20),
        (data + bytes(9000), 20),
        (id3v2() + data + ID3V1 + bytes(900) + id3v2() + data, 40),
    ):
        assert len(read(tagged, 60)) / media.RATE == pytest.approx(seconds, abs=0.4)


@pytest.mark.parametrize("share", [0.03, 0.3])
@pytest.mark.parametrize(
    ("name", "spread_s"),  # what else goes with it: the rest of a frame, a page or a cluster
    [
        *((name, 0.6) for name in ("flac", "streamed flac", "alac", "mp3", "streamed mp3")),
        *((name, 0.6) for name in ("aac", "amr", "mp4")),
        ("ogg", 2.1),
        ("streamed webm", 2.1),
        ("webm", 5),
        ("mkv with a longer video", 5),
        ("fragmented mp4", 10),
    ],
)
def test_sound_that_is_lost_in_the_middle_is_refused_with_its_length(name, spread_s, share):
    lost_s = seconds_lost(zeroed(FILES[name](), share))
    assert 0.8 * 20 * share <= lost_s <= 1.1 * 20 * share + spread_s


@pytest.mark.parametrize(
    "name",
    [name for name in FILES if " " not in name and name != "alac"] + ["fragmented mp4"],
)
def test_a_recording_that_is_cut_short_is_refused_with_what_is_missing(name):
    data = FILES[name]()
    assert seconds_lost(data[: len(data) * 7 // 10]) == pytest.approx(6, abs=1.1)


@pytest.mark.parametrize("is_stream", [False, True])
def test_damage_in_a_webm_s_last_cluster_loses_all_that_follows(is_stream):
    whole = {"cluster_time_limit": "30000", "cluster_size_limit": "1000000"}
    data = recording("webm", "libopus", is_stream, **whole)
    assert seconds_lost(zeroed(data, 0.03)) == pytest.approx(10, abs=1)


def test_samples_that_would_overflow_are_clipped():
    assert np.abs(read(media.sound_file(media.tune(1) * 1e30))).max() == 2**15


def test_bad_audio_is_refused_and_a_playlist_opens_nothing(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(good := media.sound_file(media.tune(3)))
    concat = f"ffconcat version 1.0\nfile {path}\n".encode()
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{path}\n#EXT-X-ENDLIST\n".encode()
    for data in (b"", b"junk" * 100, good[:30], concat, hls, media.file_of(PICTURE)):
        with pytest.raises(RequestError, match="file is damaged, or is not audio"):
            read(data)
    with pytest.raises(RequestError, match="has no sound"):
        read(good[: good.index(b"data") + 8])
    for max_s in (1, 2.9):  # by its header, and as it is decoded
        with pytest.raises(RequestError, match=f"is longer than {max_s} s"):
            read(good, max_s)


@given(st.integers(1, 9000), st.integers(0, 9))
def test_windows_lose_nothing_and_end_in_pauses(length, seed):
    samples = np.random.default_rng(seed).uniform(0.5, 1, length).astype(np.float32)
    samples[np.arange(length) % 300 < 30] = 0
    windows = cut_into_windows(samples, Speech(sampling_rate=100, window_samples=3000))
    assert np.array_equal(np.concatenate(windows), samples)
    assert all(0 < len(window) <= 3000 for window in windows)
    assert not any(window[-1] for window in windows[:-1])


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, target = self.path.partition("?")
        time.sleep(name == "/slow")
        self.send_response({"/to": 302, "/loop": 302, "/gone": 404}.get(name, 200))
        self.send_header("location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"x" * (5000 if name == "/large" else 3))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that is listed, and one that is not."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


def test_only_listed_hosts_are_asked_even_after_a_redirect(hosts, tmp_path):
    (listed, other), file = hosts, tmp_path / "a.png"
    file.write_bytes(b"secret")

    def fetch(url, timeout_s=20):
        config = MediaConfig(allowed_hosts=[listed.name, "127.0.0.1"], fetch_timeout_s=timeout_s)
        return asyncio.run(read_url(url, "media", config, 1000, asyncio.to_thread))

    own = f"http://{listed.name}"
    assert fetch(f"{own}/a") == fetch(f"{own}/to?/a") == b"xxx"
    for url, problem in (
        (f"http://{other.name}/a", "is on 127.0.0.1:.*not in media_config.allowed_hosts"),
        (f"http://{listed.name}@{other.name}/a", "not in media_config.allowed_hosts"),
        (f"{own}/to?http://{other.name}/a", "redirects to 127.0.0.1:"),
        (f"{own}/to?{file.as_uri()}", "No file is read"),
        (file.as_uri(), "No file is read"),
        (str(file), "No file is read"),
        (f"{own}/loop", "redirects more than 5 times"),
        (f"{own}/gone", "status 404"),
        (f"{own}/large", "over 32 MiB"),
        ("http://[", "could not be fetched"),
        ("data:image/png;base64", "not a valid data URL"),
        ("data:image/png;base64,a*b", "not a valid data URL"),
    ):
        with pytest.raises(RequestError, match=problem):
            fetch(url)
    with pytest.raises(RequestError, match="fetch_timeout_s"):
        fetch(f"{own}/slow", 0.1)
    assert not other.paths
    for url in (
        "data:;base64,+/8=",
        "DATA:a/b;BASE64,-_8",
        "data:;base64,+/\n8%3D",
        "data:,%FB%FF",
    ):
        assert fetch(url) == b"\xfb\xff"
