"""Sampling with no sort and no host synchronization. A program takes one line of logits.

It gives the reference's token: the winner of an exponential race between the tokens that are kept.
It races all that min-p keeps, and then checks the winner against top-k and top-p. If it is out,
so is every token behind it, and those miss the next race. The noise is the same each time.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..interface import SamplingTable
from .common.launch import Value, jit, launch, padded

_LONGEST_TILE = 8192
_KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}  # that differ, as float32


@jit
def _load(line: Value, ids: Value, size: Value) -> Value:
    return tl.load(line + ids, ids < size, float("-inf")).to(tl.float32)


@jit
def _best_of(scores: Value, ids: Value, size: Value) -> Value:
    """The top score, and the lowest id that has it."""
    top = tl.max(scores)
    return top, tl.min(tl.where(scores == top, ids, size))


@jit
def _likeliest(line: Value, size: Value, TILE: tl.constexpr) -> Value:
    best, best_ids = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, size, TILE):
        ids = first + tl.arange(0, TILE)
        logits = _load(line, ids, size)
        best_ids = tl.where(logits > best, ids, best_ids)
        best = tl.where(logits > best, logits, best)
    return _best_of(best, best_ids, size)


@jit
def _weigh_ahead(
    line: Value,
    top: Value,
    temperature: Value,
    floor: Value,
    floor_id: Value,
    first: Value,
    size: Value,
    TILE: tl.constexpr,
) -> Value:
    """One tile's ids, which of them rank ahead of (floor, floor_id), and the weights of those."""
    ids = first + tl.arange(0, TILE)
    logits = _load(line, ids, size)
    is_ahead = (logits > floor) | ((logits == floor) & (ids < floor_id))
    return ids, is_ahead, tl.where(is_ahead, tl.exp((logits - top) / temperature), 0)


@jit
def _survey(
    line: Value,
    top: Value,
    temperature: Value,
    floor: Value,
    floor_id: Value,
    size: Value,
    TILE: tl.constexpr,
) -> Value:
    """The number, weight and least of the tokens that rank ahead of (floor, floor_id)."""
    counts, masses = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.float32)
    lightest = tl.full([TILE], 1, tl.float32)
    for first in range(0, size, TILE):
        _, is_ahead, weights = _weigh_ahead(
            line, top, temperature, floor, floor_id, first, size, TILE
        )
        counts += is_ahead.to(tl.int32)
        masses += weights
        lightest = tl.where(is_ahead, tl.minimum(lightest, weights), lightest)
    return tl.sum(counts), tl.sum(masses), tl.min(lightest)


@jit
def _mass_of_likeliest(
    line: Value,
    top: Value,
    temperature: Value,
    count: Value,
    size: Value,
    TILE: tl.constexpr,
    KEY_BITS: tl.constexpr,
) -> Value:
    """The weight of the `count` likeliest tokens. Bisects on the bits of the last one's logit."""
    floor, num_above = float("-inf"), size
    rank, bit = tl.full([], 0, tl.uint32), tl.full([], 1 << 31, tl.uint32)
    while (bit >> (32 - KEY_BITS) != 0) & (num_above > count):
        trial_rank = rank | bit
        bits = trial_rank ^ tl.where(trial_rank >> 31 == 1, 1 << 31, 0xFFFFFFFF).to(tl.uint32)
        trial_floor = bits.to(tl.float32, bitcast=True)
        num_found, _mass, _least = _survey(line, top, temperature, trial_floor, size, size, TILE)
        if num_found >= count:
            rank, floor, num_above = trial_rank, trial_floor, num_found
        bit >>= 1
    num_found, mass, least = _survey(line, top, temperature, floor, size, size, TILE)
    return mass - (num_found - count) * least  # any surplus is tied for last


@jit
def _scramble(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@jit
def _exponential_noise(key: Value, position: Value, ids: Value) -> Value:
    inner = _scramble(key.to(tl.uint32) + position.to(tl.uint32))
    outer = _scramble((key >> 32).to(tl.uint32) ^ inner)
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ inner) + outer)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    one_less_u = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Small noise is what wins, and there float32 would round 1 - u too coarsely.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return tl.where(u < 1 / 16, series, -tl.log(one_less_u))


@jit
def _sample(
    logits: Value,
    token_ids: Value,
    rows: Value,
    positions: Value,
    temperatures: Value,
    top_ks: Value,
    top_ps: Value,
    min_ps: Value,
    noise_keys: Value,
    size: Value,
    TILE: tl.constexpr,
    KEY_BITS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    line, row = logits + index.to(tl.int64) * size, tl.load(rows + index)
    temperature, top_k, top_p = (
        tl.load(temperatures + row),
        tl.load(top_ks + row),
        tl.load(top_ps + row),
    )
    top, greedy = _likeliest(line, size, TILE)
    winner = greedy
    if temperature > 0:
        key, position = tl.load(noise_keys + row), tl.load(positions + index)
        most_tokens = tl.where(top_k > 0, tl.minimum(top_k, size), size)
        most_mass = float("inf")
        if top_p < 1:
            most_mass = top_p * _mass_of_likeliest(
                line, top, temperature, most_tokens, size, TILE, KEY_BITS
            )
        floor, floor_id, is_over = float("-inf"), size, False
        min_p = tl.load(min_ps + row)
        if min_p > 0:
            floor = top + temperature * tl.log(min_p)
        while not is_over:
            best, best_ids = tl.zeros([TILE], tl.float32), tl.full([TILE], greedy, tl.int32)
            for first in range(0, size, TILE):
                ids, _, weights = _weigh_ahead(
                    line, top, temperature, floor, floor_id, first, size, TILE
                )
                speeds = weights / _exponential_noise(key, position, ids)
                best_ids = tl.where(speeds > best, ids, best_ids)
                best = tl.where(speeds > best, speeds, best)
            _speed, winner = _best_of(best, best_ids, size)
            is_over = (winner == greedy) | ((most_tokens == size) & (top_p >= 1))
            if not is_over:
                floor, floor_id = tl.load(line + winner).to(tl.float32), winner
                count, mass, _least = _survey(line, top, temperature, floor, floor_id, size, TILE)
                is_over = (count < most_tokens) & (mass < most_mass)
    tl.store(token_ids + index, winner)


def sample(logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor) -> Tensor:
    token_ids = torch.empty_like(rows)
    settings = (table.temperature, table.top_k, table.top_p, table.min_p, table.noise_key)
    arguments = (logits, token_ids, rows, positions, *settings)
    launch(_sample, (len(rows),), *arguments, KEY_BITS=_KEY_BITS[logits.dtype], **_tiles(logits))
    return token_ids


@jit(do_not_specialize=["num_ids"])
def _log_probs(
    logits: Value,
    token_ids: Value,
    out: Value,
    num_ids: Value,
    size: Value,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    line = logits + index.to(tl.int64) * size
    top, _greedy = _likeliest(line, size, TILE)
    _count, total, _least = _survey(line, top, 1.0, float("-inf"), size, size, TILE)
    place = index * num_ids
    while place < (index + 1) * num_ids:
        logit = tl.load(line + tl.load(token_ids + place)).to(tl.float32)
        tl.store(out + place, logit - top - tl.log(total))
        place += 1


def log_probs(logits: Tensor, token_ids: Tensor) -> Tensor:
    out = logits.new_empty(token_ids.shape, dtype=torch.float32)
    num_ids = token_ids.shape[1:].numel()
    launch(_log_probs, (len(logits),), logits, token_ids, out, num_ids, **_tiles(logits))
    return out


def _tiles(logits: Tensor) -> dict[str, int]:
    tile = min(_LONGEST_TILE, padded(logits.shape[1], 32))
    return {"size": logits.shape[1], "TILE": tile, "num_warps": max(1, tile // 256)}
