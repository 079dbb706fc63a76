"""Tokenizing a request's text. Long text goes to threads that streams do not use."""

import functools
import hashlib
from collections.abc import Callable
from typing import TypeVar

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

from ...core.config.limits import MAX_TOKENIZED, MAX_WORDS, Limits
from ...core.protocol.checks import check_strings, refuse_beside, too_long
from ...core.tenancy.shared_threads import SharedThreads
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenant_cache import TenantCache
from ...core.tenancy.tenants import current_tenant, tenant_of
from ...core.utils.errors import invalid, overloaded
from .chat import render_messages
from .image_parts import with_image_text
from .markers import BREAK, without_breaks
from .tokenizer import Tokenizer

_MAX_INLINE_CHARACTERS = 1024  # longer text is tokenized off the event loop
_MAX_INLINE_MESSAGES, _MAX_INLINE_BYTES = 16, 1 << 14

_bad_words = TenantCache[bytes](32)  # every prompt of a list has the same
_chat_pieces = TenantCache[bytes](16 << 20)  # each turn of a chat repeats the earlier ones
_ENTRY_BYTES = 512  # that a piece takes there, besides its tokens
T = TypeVar("T")

_HUGE_CHARACTERS = 1 << 16
_MIN_QUEUE = 64
_PIECE_LENGTH = 1 << 14


class TextThreads:
    """Huge texts have their own pool, which bounds their memory and keeps small ones moving."""

    def __init__(self, max_queued: int) -> None:
        self._usual = SharedThreads(2, "text"), Shares()
        self._huge = SharedThreads(1, "huge-text"), Shares()
        self._max_queued = max(max_queued, _MIN_QUEUE)

    async def run(self, num_characters: int, work: Callable[[], T]) -> T:
        threads, waiting = self._huge if num_characters > _HUGE_CHARACTERS else self._usual
        if not waiting.has_room(tenant := current_tenant.get(), self._max_queued):
            raise overloaded(f"{self._max_queued} prompts are waiting to be tokenized.")
        waiting.add(tenant)
        try:
            return await threads.run(tenant, work)
        finally:
            waiting.remove(tenant)


def resolve_truncation(request: Request, limits: Limits) -> None:
    """Validate truncation, and replace -1 with the longest prompt that leaves room for output."""
    if (side := request.truncation_side) not in ("", "left", "right"):
        raise invalid("truncation_side", f"must be left or right, not {side[:64]!r}")
    if (num_kept := request.truncate_prompt_tokens) == -1:
        num_output = 1 if request.fit_max_tokens else max(1, request.max_tokens)
        room = min(limits.max_prompt_len, limits.max_seq_len - num_output)
        request.truncate_prompt_tokens = max(1, room)
    elif num_kept < 1 and request.HasField("truncate_prompt_tokens"):
        problem = f"must be at least 1, or -1 for as many as fit, not {num_kept}"
        raise invalid("truncate_prompt_tokens", problem)


async def tokenize_prompt(
    request: Request,
    tokenizer: Tokenizer,
    limits: Limits | None,
    threads: TextThreads,
    media: MediaInfo | None = None,
) -> None:
    """With `limits`, text that can never fit is refused untokenized. `messages` set `prompt`."""
    if request.stop and tokenizer.backend is None:
        raise invalid("stop", "cannot be used, because the model has no tokenizer")
    adds_special = request.add_special_tokens or not request.HasField("add_special_tokens")
    has_breaks = False
    if request.messages:
        refuse_beside(
            "messages", prompt=request.HasField("prompt"), input_token_ids=request.input_token_ids
        )
        size_bytes = request.ByteSize() - sum(media.ByteSize() for media in request.media)
        render = functools.partial(render_messages, request, tokenizer)
        is_quick = len(request.messages) <= _MAX_INLINE_MESSAGES and size_bytes <= _MAX_INLINE_BYTES
        request.prompt, has_breaks = render() if is_quick else await threads.run(size_bytes, render)
        adds_special = request.add_special_tokens  # the template has put them in
    elif request.HasField("chat_options"):
        raise invalid("chat_options", "needs messages")
    if request.HasField("prompt") and request.input_token_ids:
        raise invalid("prompt", "cannot be given along with input_token_ids")
    if media is not None and request.media and request.prompt:
        request.prompt = with_image_text(request.prompt, media)
    may_be_empty = continues_session(request) or request.media or request.encoder_input_token_ids
    if request.HasField("prompt") and (request.prompt or not may_be_empty):
        text = _text_to_read(request, tokenizer, limits) if limits else request.prompt
        if limits is None and len(text) > MAX_TOKENIZED:
            raise invalid("prompt", f"has {len(text)} characters, and the limit is {MAX_TOKENIZED}")
        encode = functools.partial(_add_tokens, request, tokenizer, text, adds_special, has_breaks)
        if len(text) <= _MAX_INLINE_CHARACTERS:
            encode()
        elif limits and not adds_special:  # a call that only counts tokens may have no salt
            in_pieces = functools.partial(_add_chat_tokens, request, tokenizer, text, has_breaks)
            await threads.run(len(text), in_pieces)
        else:
            await threads.run(len(text), encode)
        if has_breaks:
            request.prompt = without_breaks(request.prompt)
    _truncate(request)


def continues_session(request: Request) -> bool:
    """Whether its prompt is appended to an earlier turn of a session."""
    return request.session_params.HasField("rid")


def put_before_prompt(request: Request, token_ids: list[int], tokenizer: Tokenizer) -> None:
    """Prepend tokens. The prompt loses its BOS, which has no place in the middle of a text."""
    own = request.input_token_ids[:]
    if own and own[0] == _added_bos(tokenizer):
        del own[0]
    request.input_token_ids[:] = token_ids + own
    _truncate(request)


async def add_bad_words(request: Request, tokenizer: Tokenizer, threads: TextThreads) -> None:
    if not request.bad:
        return
    if tokenizer.backend is None:
        raise invalid("bad", "cannot be used, because the model has no tokenizer")
    check_strings("bad", words := request.bad[:], MAX_WORDS // 2)
    tenant, key = tenant_of(request), (tokenizer, request.cache_salt, *words)

    def spell() -> bytes:  # another prompt of its list may have done it while this waited
        known = _bad_words.get(tenant, key)
        return known or _bad_words.put(tenant, key, _encode_bad_words(words, tokenizer))

    size = sum(map(len, words))
    is_quick = size <= _MAX_INLINE_CHARACTERS or _bad_words.get(tenant, key)
    request.MergeFromString(spell() if is_quick else await threads.run(size, spell))


def _encode_bad_words(words: list[str], tokenizer: Tokenizer) -> bytes:
    """A serialized request that has only `bad_words`."""
    spellings = [space + (word.lstrip(" ") or word) for word in words for space in ("", " ")]
    spelled = Request()
    for token_ids in dict.fromkeys(tuple(tokenizer.encode(text, False)) for text in spellings):
        spelled.bad_words.add(token_ids=token_ids)
    return spelled.SerializeToString()


def prompt_text(request: Request, tokenizer: Tokenizer) -> str:
    """The text of a prepared request's prompt, for `echo`."""
    is_whole = not request.truncate_prompt_tokens and not continues_session(request)
    if request.HasField("prompt") and is_whole:
        return request.prompt
    return tokenizer.decode(request.input_token_ids[:])


def _truncate(request: Request) -> None:
    if num_kept := request.truncate_prompt_tokens:
        cut = slice(num_kept, None) if request.truncation_side == "right" else slice(-num_kept)
        del request.input_token_ids[cut], request.position_ids[cut]


def _added_bos(tokenizer: Tokenizer) -> int | None:
    """The token that the tokenizer puts before any text.

    Not its `bos_token`: SmolLM2's is `<|im_start|>`, which opens every message of a chat.
    """
    if tokenizer.backend is None:
        return None
    added, plain = (tokenizer.encode("a", adds_special)[:1] for adds_special in (True, False))
    return added[0] if added != plain else None


def _add_tokens(
    request: Request, tokenizer: Tokenizer, text: str, adds_special: bool, has_breaks: bool
) -> None:
    """In slices, since one call on a long list would hold the GIL too long."""
    token_ids = tokenizer.encode(text, adds_special, has_breaks)
    for start in range(0, len(token_ids), _PIECE_LENGTH):
        request.input_token_ids.extend(token_ids[start : start + _PIECE_LENGTH])


def _add_chat_tokens(request: Request, tokenizer: Tokenizer, text: str, has_breaks: bool) -> None:
    """Only the pieces that are new to this tenant and salt are tokenized."""
    tenant = tenant_of(request)
    for piece in tokenizer.split(text, _MAX_INLINE_CHARACTERS):
        is_broken = has_breaks and BREAK in piece
        key = tokenizer, request.cache_salt, is_broken, hashlib.sha256(piece.encode()).digest()
        if (data := _chat_pieces.get(tenant, key)) is None:
            own = Request()
            _add_tokens(own, tokenizer, piece, adds_special=False, has_breaks=is_broken)
            data = own.SerializeToString()
            _chat_pieces.put(tenant, key, data, len(data) + _ENTRY_BYTES + len(request.cache_salt))
        request.MergeFromString(data)


def _text_to_read(request: Request, tokenizer: Tokenizer, limits: Limits) -> str:
    text = request.prompt
    if not text:
        raise invalid("prompt", "is empty: a prompt needs at least 1 token")
    if num_kept := min(request.truncate_prompt_tokens, limits.max_seq_len):
        # Twice what is needed, so that the cut in the text is far from the kept tokens.
        length = 2 * num_kept * tokenizer.max_token_length + _MAX_INLINE_CHARACTERS
        return text[:length] if request.truncation_side == "right" else text[-length:]
    if len(text) > limits.max_seq_len * tokenizer.max_token_length > 0:
        raise too_long("prompt", f"has {len(text)} characters", limits.max_seq_len)
    return text
