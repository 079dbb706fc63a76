"""The disk tier under a real engine. A restart is a new engine on the same folder."""

import contextlib
import os
import resource
import signal
import stat
import struct
import threading
import zlib

import pytest
import tiny
import torch
from engines import NATIVE_KERNELS, load, make_engine, new_request, run_requests
from fleets import wait_until
from tiny import random_prompt

from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.engine.kv_cache.offload import disk_thread
from splitserve.engine.kv_cache.offload.block_file import BlockFiles
from splitserve.engine.kv_cache.offload.tier import Key

PROMPT = random_prompt(256, seed=1)
FILE_BYTES = 12288  # a block of 8,192 bytes and its header, in pages


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="module")
def right(model):
    return run_requests(make_engine(model), [new_request(PROMPT, 8, wants_log_probs=True)])


class Server:
    def __init__(self, model, folder, *sets):
        sets = ("kv_cache_config.max_tokens=320", f"kv_cache_config.disk_cache_dir={folder}", *sets)
        self.engine = make_engine(model, *sets)
        self.tiers = self.engine.scheduler.cache.tiers
        self.disk, self._woken = self.tiers.all[-1], threading.Event()
        self.tiers.wake = self._woken.set

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.disk.settle()
        self.disk._lock.close()

    def run(self, tokens=PROMPT, **fields):
        self.engine.add_request(state := new_request(tokens, 8, wants_log_probs=True, **fields))
        while not (sequence := state.sequences[0]).has_ended:
            self._woken.clear()
            assert self.engine.step() or self._woken.wait(20)
        self.stats = state.stats
        return [(sequence.token_ids[len(tokens) :], sequence.log_probs)]

    def load(self):
        self.engine.step()
        return self.engine.scheduler.load()

    def evict(self, seed=2):
        self.run(random_prompt(310, seed))
        self.disk.settle()
        self.tiers.poll()


def fill(model, folder, *sets):
    """Returns the files of `PROMPT`, the first block's first."""
    with Server(model, folder, *sets) as server:
        server.run()
        server.evict()
    return sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)[-8:]


@pytest.mark.parametrize("host_bytes", [0, 1 << 20])
def test_blocks_come_back_from_the_fastest_tier_and_after_a_restart(
    model, right, tmp_path, host_bytes
):
    with Server(model, tmp_path, f"kv_cache_config.host_cache_size={host_bytes}") as server:
        server.run()
        server.evict()
        assert server.run() == right
        counts = (server.stats.num_blocks_from_host, server.stats.num_blocks_from_disk)
        assert counts == ((8, 0) if host_bytes else (0, 8))
    with Server(model, tmp_path) as server:
        assert server.run(cache_salt="other") == right
        assert server.stats.num_cached_tokens == 0
        assert server.run() == right
        assert (server.stats.num_cached_tokens, server.stats.num_blocks_from_disk) == (255, 8)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*.kv")} == {0o600}


def overwrite(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 2
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": lambda path, other: overwrite(path, 5000),
    "another version": lambda path, other: overwrite(path, 8),
    "torn": lambda path, other: os.truncate(path, 4096),
    "empty": lambda path, other: os.truncate(path, 0),
    "zeros": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another block's": lambda path, other: path.write_bytes(other.read_bytes()),
    "gone": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(model, right, tmp_path, damage, is_running):
    files = fill(model, tmp_path)
    for path in () if is_running else files[3:6]:
        damage(path, files[0])
    with Server(model, tmp_path) as server:
        for path in files[3:6] if is_running else ():
            damage(path, files[0])
        assert server.run() == right
        assert (server.stats.num_cached_tokens, server.stats.num_blocks_from_disk) == (96, 3)
        server.evict()
        assert server.run() == right
        assert server.stats.num_blocks_from_disk == 8


@pytest.mark.parametrize("change", ["weights", "kernels", "window", "dtype", "block size"])
def test_files_from_another_setup_are_misses_and_go_first(model, tiny_model, tmp_path, change):
    sets = {
        "window": ["kv_cache_config.max_attention_window=300"],
        "dtype": ["kv_cache_config.dtype=int8"],
        "block size": ["kv_cache_config.tokens_per_block=16"],
    }.get(change, [])
    other = model
    if change == "weights":
        other = load(tiny.write_model(tmp_path / "model", seed=1, dtype=torch.bfloat16))
    elif change == "kernels":
        other = load(tiny_model, "reference" if NATIVE_KERNELS else "triton")
    old = fill(other, tmp_path / "cache", *sets)
    size = f"kv_cache_config.disk_cache_size={9 * FILE_BYTES}"
    with Server(model, tmp_path / "cache", size) as server:
        server.run()
        assert server.stats.num_cached_tokens == 0
        server.evict()
    assert sum(path.exists() for path in old) <= 1


def test_the_folder_stays_within_its_size_and_strangers_files_are_left(model, tmp_path):
    fill(model, tmp_path)
    (note := tmp_path / "mixed-0" / "notes.txt").write_text("mine")
    with Server(model, tmp_path, f"kv_cache_config.disk_cache_size={5 * FILE_BYTES}") as server:
        server.run()
        assert server.stats.num_blocks_from_disk >= 4  # a prompt's start is the last to go
        for seed in range(3):
            server.evict(seed)
            assert len(list(tmp_path.glob("*/*.kv"))) == 5
        server.engine.scheduler.cache.flush()
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["lock", note.name]


def test_two_workers_share_a_folder_and_each_finds_its_own_again(model, tmp_path):
    for num_cached in (0, 255):
        with Server(model, tmp_path) as first, Server(model, tmp_path) as second:
            for server, seed in ((first, 10), (second, 11)):
                server.run(random_prompt(256, seed))
                assert server.stats.num_cached_tokens == num_cached
                server.evict()


def test_a_disk_that_takes_no_more_only_turns_the_tier_off(model, right, tmp_path, caplog):
    fill(model, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Server(model, tmp_path) as server:
        before = set(tmp_path.glob("*/*"))
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))  # a write fails part-way
        try:
            server.evict(seed=3)
            server.evict(seed=4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        server.evict(seed=5)
        assert set(tmp_path.glob("*/*")) == before
        assert "File too large" in server.engine.scheduler.load().disk_cache.problem
        assert server.run() == right
        assert server.stats.num_blocks_from_disk == 8
    assert caplog.text.count("takes no more blocks") == 1


@contextlib.contextmanager
def impatience():
    """Only for as long as a call really hangs, so that a busy machine makes no other late."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_thread, "TIMEOUT_S", 0.05)
        yield


class Hang:
    """In place of a method of `BlockFiles`: it starts only when the test lets it."""

    def __init__(self, monkeypatch, name):
        self.is_over, self.num_calls, method = threading.Event(), 0, getattr(BlockFiles, name)

        def hang(*arguments):
            self.num_calls += 1
            assert self.is_over.wait(60)
            return method(*arguments)

        monkeypatch.setattr(BlockFiles, name, hang)


def test_fifos_in_place_of_files_are_a_miss_and_a_problem_and_later_hits_work(
    model, right, tmp_path
):
    files = fill(model, tmp_path)
    with Server(model, tmp_path) as server:
        for path in files:
            path.unlink()
            os.mkfifo(path)
        os.link(files[0], fifo := tmp_path / "fifo")
        with impatience():
            assert server.run() == right
        assert server.stats.num_cached_tokens == 0
        wait_until(lambda: f"a read of {files[0]} has hung" in server.load().disk_cache.problem)
        server.evict()
        assert server.run() == right
        assert server.stats.num_blocks_from_disk == 8
        assert server.load().blocks.in_use == 0

        fifo.write_bytes(b"")  # which lets the read return
        wait_until(lambda: not server.load().disk_cache.problem)


def test_a_hang_up_frees_the_blocks_of_a_read_which_then_writes_to_none(
    model, tmp_path, monkeypatch
):
    fill(model, tmp_path)
    other = random_prompt(310, seed=7)  # it needs every block of the pool
    monkeypatch.setattr(disk_thread, "TIMEOUT_S", 600)
    read = Hang(monkeypatch, "read")
    with Server(model, tmp_path) as server:
        server.engine.add_request(state := new_request(PROMPT, 8))
        assert server.load().blocks.in_use >= 8
        wait_until(lambda: read.num_calls)
        server.engine.remove_request(state)
        assert server.load().blocks.in_use == 0

        expected = server.run(other)
        read.is_over.set()
        server.tiers._fetches[0].damaged.result(60)
        assert server.run(other) == expected
        assert server.stats.num_cached_tokens >= 288
        assert (read.num_calls, server.load().disk_cache.num_hits) == (1, 0)


def test_a_hit_in_host_memory_does_not_wait_for_the_disk(model, tmp_path, monkeypatch):
    fill(model, tmp_path)
    monkeypatch.setattr(disk_thread, "TIMEOUT_S", 600)
    with Server(model, tmp_path, "kv_cache_config.host_cache_size=1MiB") as server:
        expected = server.run(short := random_prompt(33, seed=8))
        server.evict(seed=9)
        read = Hang(monkeypatch, "read")
        server.engine.add_request(new_request(PROMPT[:65], 1))
        wait_until(lambda: server.load() and read.num_calls)
        assert server.run(short) == expected
        assert server.stats.num_blocks_from_host == 1
        read.is_over.set()


def test_a_dead_disk_holds_up_no_request_or_flush_and_is_used_again_once_it_is_back(
    model, right, tmp_path, monkeypatch
):
    fill(model, tmp_path)
    with Server(model, tmp_path) as server:
        server.evict(seed=3)
        server.evict(seed=4)
        read, write = Hang(monkeypatch, "read"), Hang(monkeypatch, "write")
        with impatience():
            server.run(random_prompt(310, seed=5))
            stall = f"a write to {tmp_path}/mixed-0 has hung"
            wait_until(lambda: stall in server.load().disk_cache.problem)
            assert server.run() == right
            server.run(random_prompt(310, seed=3))
            assert (server.stats.num_cached_tokens, read.num_calls) == (0, 1)
            server.engine.scheduler.cache.flush()
            with pytest.raises(RequestError, match="its files are not gone: a write to"):
                server.disk.settle()
        read.is_over.set()
        write.is_over.set()
        wait_until(lambda: not list(tmp_path.glob("*/*.kv")))
        wait_until(lambda: not server.load().disk_cache.problem)
        server.run()
        server.evict()
        assert server.run() == right
        assert server.stats.num_blocks_from_disk == 8


def test_a_worker_whose_scan_hangs_starts_with_no_blocks_on_disk(model, right, tmp_path):
    fill(model, tmp_path)
    (lock := tmp_path / "mixed-0" / "lock").unlink()
    os.mkfifo(lock)
    with impatience():
        server = Server(model, tmp_path)
    assert server.run() == right
    server.run(random_prompt(310, seed=3))
    disk = server.load().disk_cache
    assert (disk.num_blocks, disk.problem) == (0, f"the scan of {tmp_path} hung at start-up")
    os.close(os.open(lock, os.O_RDONLY | os.O_NONBLOCK))


def test_version_1_of_the_format_is_read_as_it_is_documented(tmp_path):
    fingerprint, block_hash, data = bytes(range(32)), bytes(range(32, 64)), b"kv" * 8
    header = b"SPLITKV\n\1\0\0\0" + fingerprint + block_hash
    header += struct.pack("<IQI", 0, len(data), zlib.crc32(data))
    (path := tmp_path / f"0001020304050607-0-{block_hash.hex()}.kv").write_bytes(header + data)
    files = BlockFiles(tmp_path, fingerprint, [len(data)])
    assert files.key_of(path, path.stat().st_size) == Key(0, block_hash)
    assert files.read(Key(0, block_hash)).tobytes() == data


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("disk_cache_dir=/dev/null/kv", "disk_cache_dir: cannot use /dev/null/kv: Not a directory"),
        ("disk_cache_size=10", "disk_cache_size is 10 bytes, and one block takes 8192"),
        ("host_cache_size=4", "host_cache_size is 4 bytes"),
        ("host_cache_size=1PB", "This machine has"),
    ],
)
def test_a_tier_that_cannot_work_is_refused_at_start_up(model, tmp_path, setting, words):
    with pytest.raises(SetupError, match=words):
        Server(model, tmp_path, f"kv_cache_config.{setting}")


def test_with_no_reuse_there_are_no_tiers(model, tmp_path, caplog):
    sets = (f"kv_cache_config.disk_cache_dir={tmp_path}", "kv_cache_config.enable_block_reuse=no")
    assert not make_engine(model, *sets).scheduler.cache.tiers
    assert "there is no host or disk cache" in caplog.text
