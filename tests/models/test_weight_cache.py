"""Packed weights are shared through a file, which is never used if it is stale or damaged."""

import errno
import fcntl
import hashlib
import os
import shutil
import threading

import pytest
import tiny
import torch
import variants
from engines import load, logits_after

from splitserve.kernels import memory
from splitserve.kernels.release import ReleasedMemory, TensorBackup
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader import cache_files, weight_cache
from splitserve.models.loader.load import load_draft_copy
from splitserve.models.loader.new_weights import NewWeights
from splitserve.models.weights import reader
from splitserve.models.weights.packer import WeightPacker

PROMPT = tiny.random_prompt(20, seed=0)


pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def written(monkeypatch):
    """The modules whose matrices have been packed."""
    modules, write = [], WeightPacker._write

    def note(packer, matrix, piece):
        modules.append(piece.module)
        write(packer, matrix, piece)

    monkeypatch.setattr(WeightPacker, "_write", note)
    return modules


def cached(folder, size_bytes=1 << 30, **options):
    return load(folder, cache_size_bytes=size_bytes, **options)


def packed_in(cache):
    return [path for path in cache.glob("*") if path.suffix != ".config"]


def behaviour(model):
    return model.digest, torch.stack(logits_after(model, PROMPT, 2)).tolist()


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((family, None) for family in variants.DISTINCT),
        ("llama", "int8"),
        ("mixtral", "int4"),
        ("kimi_linear", None),
        ("granitemoehybrid", "int8"),
    ],
)
def test_a_second_load_packs_nothing_and_gives_the_same_bits(family, quantization, written):
    folder = variants.folder_of(family)
    expected = behaviour(load(folder, quantization=quantization))
    first = cached(folder, quantization=quantization)
    written.clear()
    second = cached(folder, quantization=quantization)
    assert not written
    assert behaviour(first) == behaviour(second) == expected
    assert all(model.head.weight in model.parameters.shared for model in (first, second))


def test_each_way_of_packing_has_its_own_file_that_only_its_owner_reads(folder, cache):
    for options in ({}, {"dtype": "float32"}, {"quantization": "int8"}, {}):
        assert behaviour(cached(folder, **options)) == behaviour(load(folder, **options))
    assert [path.stat().st_mode & 0o777 for path in packed_in(cache)] == [0o600] * 3


def test_a_checkpoint_that_changes_in_place_with_its_size_and_time_is_read_again(folder, cache):
    before, path = behaviour(cached(folder)), folder / "model.safetensors"
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2 & ~1)
        file.write(bytes(512))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert behaviour(cached(folder)) == behaviour(load(folder)) != before
    assert len(packed_in(cache)) == 1


def test_a_file_from_other_source_code_is_not_used(folder, monkeypatch, written):
    cached(folder)
    written.clear()
    monkeypatch.setattr(weight_cache, "source_digest", lambda: "another release")
    cached(folder)
    assert written


def test_a_file_for_a_library_with_other_panels_is_not_used(folder, written):
    cached(folder, kernels=(kernels := select_kernels("auto", 1)))
    written.clear()
    kernels.panel_layout = (1, 1, 1)
    cached(folder, kernels=kernels)
    assert written


def test_another_users_file_is_not_used(folder, monkeypatch, caplog):
    cached(folder)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cached(folder).parameters.shared is None
    assert "another user's" in caplog.text


def test_packing_keeps_no_layer_in_memory_once_it_is_written(folder, monkeypatch):
    packed, write = [], weight_cache._WritingArena._write

    def note(arena, tensors):
        assert not any(tensor.any() for earlier in packed for tensor in earlier)
        packed.append(tensors)
        write(arena, tensors)

    monkeypatch.setattr(weight_cache._WritingArena, "_write", note)
    model = cached(folder)
    assert len(list(filter(None, packed))) == len(model.layers) > 1


def test_huge_pages_are_asked_for_before_the_file_is_read(folder, monkeypatch):
    cached(folder)
    calls, read = [], weight_cache._read_trailer
    monkeypatch.setattr(weight_cache, "on_huge_pages", lambda m: calls.append("huge") or m)
    monkeypatch.setattr(weight_cache, "_read_trailer", lambda m: calls.append("read") or read(m))
    cached(folder)
    assert calls == ["huge", "read"]


def test_a_stale_file_is_not_read_through(folder, monkeypatch):
    cached(folder)
    os.utime(folder / "model.safetensors", (1, 1))
    monkeypatch.delattr(weight_cache.xxhash, "xxh3_128_digest")
    assert cached(folder).parameters.shared is not None


def test_neither_a_second_load_nor_a_draft_copy_hashes_the_checkpoint(folder, monkeypatch):
    cached(folder)
    monkeypatch.setattr(reader, "hashlib", None)
    copy = load_draft_copy(find_checkpoint(str(folder)), cached(folder), "int8", print, 1 << 30)
    monkeypatch.setattr(reader, "hashlib", hashlib)
    int8 = cached(folder, quantization="int8")  # which must not take the copy's file
    assert behaviour(int8) == behaviour(load(folder, quantization="int8"))
    assert behaviour(copy)[1] == behaviour(int8)[1]


def test_a_draft_copy_does_not_push_its_model_out(folder, cache, caplog):
    model, (path,) = cached(folder), packed_in(cache)
    copy = load_draft_copy(find_checkpoint(str(folder)), model, "int8", print, path.stat().st_size)
    assert (copy.parameters.shared, packed_in(cache)) == (None, [path])
    assert "has room for" in caplog.text


def test_a_worker_that_has_to_wait_is_given_an_outline_first(folder, cache, written):
    model, (path,), sizes = cached(folder), packed_in(cache), []
    cached(folder, while_waiting=pytest.fail)
    written.clear()
    with path.rename(partial := path.with_suffix(".partial")).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)

        def finish(outline):
            sizes.append(outline.parameters.size_bytes)
            partial.rename(path)
            file.close()

        assert behaviour(cached(folder, while_waiting=finish)) == behaviour(model)
    assert (sizes, written) == ([model.parameters.size_bytes], [])


def test_a_disk_that_fills_up_leaves_no_file_and_the_same_model(folder, cache, monkeypatch, caplog):
    write = weight_cache._WritingArena._write

    def fill_up(arena, tensors):
        write(arena, tensors)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(weight_cache._WritingArena, "_write", fill_up)
    assert behaviour(cached(folder)) == behaviour(load(folder))
    assert ("No space left" in caplog.text, packed_in(cache)) == (True, [])


def test_a_checkpoint_that_changes_while_it_is_packed_is_not_kept(folder, cache):
    def touch(fraction):
        os.utime(folder / "model.safetensors", (1, 1))

    assert cached(folder, report_progress=touch).parameters.shared is None
    assert not packed_in(cache)


def test_weights_that_change_while_they_are_packed_get_their_new_digest(folder, monkeypatch):
    before, finish = cached(folder, 0).digest, weight_cache._WritingArena.finish

    def overwrite(arena, trailer):
        with (path := folder / "model.safetensors").open("r+b") as file:
            file.seek(path.stat().st_size // 2 & ~1)
            file.write(bytes(512))
        finish(arena, trailer)

    monkeypatch.setattr(weight_cache._WritingArena, "finish", overwrite)
    assert cached(folder).digest == load(folder).digest != before


def flip(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:]


@pytest.mark.parametrize(
    "damage",
    [*map(flip, (0, 70_000, -30, -24, -17, -1)), lambda data: data[:9], lambda data: b""],
)
def test_a_damaged_file_is_replaced(folder, cache, damage):
    expected = behaviour(cached(folder))
    (path,) = packed_in(cache)
    path.write_bytes(damage(sound := path.read_bytes()))
    assert behaviour(cached(folder)) == expected
    assert path.read_bytes() == sound


@pytest.mark.parametrize("can_remap", [True, False])
def test_an_update_changes_neither_the_file_nor_another_worker(
    folder, tmp_path, monkeypatch, caplog, can_remap
):
    if not can_remap:  # as an old kernel does, it refuses a flag that it does not know
        monkeypatch.setattr(memory, "_MOVE_AND_KEEP_SOURCE", 1 << 20)
    other = tiny.write_model(tmp_path / "other", seed=1, dtype=torch.bfloat16)
    updated, bystander = cached(folder), cached(folder)
    before = behaviour(bystander)
    updated.parameters.detach()
    assert behaviour(updated) == before
    (update := NewWeights(updated)).add_checkpoint(find_checkpoint(str(other)))
    updated.parameters.write(update.values)
    assert behaviour(updated) == behaviour(load(other))
    assert behaviour(bystander) == behaviour(cached(folder)) == before
    assert updated.parameters.private_tensors() == updated.parameters.tensors()
    assert caplog.text.count("mremap failed: Invalid argument") == (not can_remap)

    backup = TensorBackup(updated.parameters.private_tensors(), lambda: tmp_path)
    ReleasedMemory(updated.parameters.tensors()).reacquire()
    backup.restore()
    assert behaviour(updated) == behaviour(load(other))


def test_released_matrices_come_back_from_the_file_even_if_it_was_deleted(folder, cache):
    expected = behaviour(model := cached(folder))
    shutil.rmtree(cache)
    shared = [x for x in model.parameters.tensors() if x in model.parameters.shared]
    ReleasedMemory(shared).reacquire()
    assert behaviour(model) == expected


def test_workers_that_start_together_pack_once(folder, written):
    models = []
    threads = [threading.Thread(target=lambda: models.append(cached(folder))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(written) == len(set(written))
    assert [model.parameters.shared is not None for model in models] == [True] * 3


@pytest.mark.parametrize("is_frozen", [False, True], ids=["dead", "frozen"])
def test_a_worker_that_stops_while_packing_holds_up_no_other(folder, cache, monkeypatch, is_frozen):
    expected = behaviour(cached(folder))
    (path,) = packed_in(cache)
    monkeypatch.setattr(weight_cache, "_PATIENCE_S", 0.05)
    with path.rename(path.with_suffix(".partial")).open("ab") as file:
        if is_frozen:
            fcntl.flock(file, fcntl.LOCK_EX)
        assert behaviour(cached(folder)) == expected
    assert path.exists() != is_frozen


def test_the_least_recently_used_file_makes_room(folder, cache):
    def file_of(dtype, size_bytes=1 << 30):
        before = set(packed_in(cache))
        cached(folder, size_bytes, dtype=dtype)
        (path,) = set(packed_in(cache)) - before
        os.utime(path, (1, 1))
        return path

    used, unused = file_of("bfloat16"), file_of("float32")
    cached(folder, dtype="bfloat16")
    new = file_of("float16", used.stat().st_size + unused.stat().st_size)
    assert set(packed_in(cache)) == {used, new}


def test_it_deletes_what_a_killed_worker_left_and_nothing_of_others(folder, cache):
    cache.mkdir()
    names = f"{'0' * 32}.partial", f"{'1' * 32}.partial", "yolo.partial", "yolo.weights"
    _, in_use, *others = paths = [cache / name for name in names]
    for path in paths:
        path.write_bytes(b"x")
    os.truncate(others[-1], 1 << 30)
    with in_use.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert cached(folder).parameters.shared is not None
    assert [path for path in paths if path.exists()] == [in_use, *others]


def test_a_user_with_no_home_gets_no_folder_named_tilde(folder, monkeypatch, caplog):
    for name in (cache_files.FOLDER_VARIABLE, "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(folder)
    assert cached(folder).parameters.shared is None
    assert "no home" in caplog.text
    assert not (folder / "~").exists()


@pytest.mark.parametrize("problem", ["too small", "no folder"])
def test_without_the_cache_it_loads_as_before_and_says_why(folder, cache, caplog, problem):
    if problem == "no folder":
        cache.touch()
    model = cached(folder, 2000 if problem == "too small" else 1 << 30)
    assert model.parameters.shared is None
    assert behaviour(model) == behaviour(load(folder))
    assert caplog.text.count("cannot be shared or kept") == 1
    assert cache.is_file() or not packed_in(cache)
