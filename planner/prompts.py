"""Turns a file's prompts into the tokens that the model would get, for a simulation."""

from dataclasses import replace

from splitserve.v1.inference_pb2 import Request

from ..core.config.settings import WorkerSettings
from ..core.utils.errors import RequestError, SetupError
from ..loadtest.load.prompts import Messages, Prompt, RecordedPrompt, UserPrompt
from ..loadtest.load.workload import Workload
from ..models.config.checkpoint import (
    Checkpoint,
    find_config,
    find_tokenizer,
    model_of,
    tokenizer_of,
)
from ..router.text.chat import render_messages
from ..router.text.tokenizer import Tokenizer, read_chat_template


def tokenize(workload: Workload, settings: WorkerSettings, chat_template: str | None) -> Workload:
    """Prompts that start alike then share their cached blocks, as they would on a server."""
    prompts = [spec.prompt for spec in workload.requests if isinstance(spec.prompt, UserPrompt)]
    contents = {id(prompt.content): prompt.content for prompt in prompts}  # a short file repeats
    token_ids = {key: each for key, each in contents.items() if isinstance(each[0], int)}
    if len(token_ids) < len(contents):
        tokenizer = _load_tokenizer(settings, chat_template)
        for number, (key, content) in enumerate(contents.items(), start=1):
            try:
                token_ids.setdefault(key, _encode(tokenizer, content))
            except RequestError as error:
                problem = f"cannot be sent to {settings.model}: {error}"
                raise SetupError(f"Prompt {number:,} {problem}") from None
    recorded = (RecordedPrompt(token_ids[id(p.content)], str(p.lap), Request()) for p in prompts)  # pyright: ignore[reportArgumentType]
    pairs = zip(workload.requests, recorded, strict=True)
    return replace(workload, requests=tuple(replace(spec, prompt=each) for spec, each in pairs))


def _load_tokenizer(settings: WorkerSettings, chat_template: str | None) -> Tokenizer:
    if other := tokenizer_of(settings):
        checkpoint = Checkpoint(other.name, find_tokenizer(other))
    else:
        checkpoint = find_config(model_of(settings), needs_tokenizer=True)
    files = {path.name: path.read_bytes() for path in checkpoint.tokenizer_files()}
    tokenizer = Tokenizer(files, read_chat_template(chat_template))
    if tokenizer.backend is None:
        raise SetupError(
            f"{checkpoint.name} has no tokenizer, which --prompts needs to count their tokens."
        )
    return tokenizer


def _encode(tokenizer: Tokenizer, prompt: Prompt) -> Prompt:
    """For a model with no chat template, messages are joined as plain text."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, add_special_tokens=True)
    messages = [each for each in prompt if isinstance(each, dict)]
    if not messages:
        return prompt
    if not tokenizer.has_chat_template:
        return _encode(tokenizer, "\n\n".join(message["content"] for message in messages))
    text, has_breaks = render_messages(_chat_request(messages), tokenizer)
    return tokenizer.encode(text, add_special_tokens=False, has_breaks=has_breaks)


def _chat_request(messages: Messages) -> Request:
    request = Request()
    for message in messages:
        added = request.messages.add(role=str(message["role"]), content=message["content"])
        added.tool_call_id = str(message.get("tool_call_id") or "")
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                name, arguments = (str(function.get(key, "")) for key in ("name", "arguments"))
                added.tool_calls.add(id=str(call.get("id", "")), name=name, arguments=arguments)
    return request
