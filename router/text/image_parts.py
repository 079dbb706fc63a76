"""Taking the images out of chat messages, and marking their places for the template."""

import itertools
import secrets
from typing import Any

from splitserve.v1.chat_pb2 import ChatMessage
from splitserve.v1.inference_pb2 import ModelInfo, Request
from splitserve.v1.media_pb2 import MediaInfo

from ...core.multimodal.grids import takes_images
from ...core.utils.errors import invalid

# Stands for an image in a message's text while messages are rewritten. No user can guess it.
_MARK = secrets.token_hex(16)


def check_takes_images(model: ModelInfo, param: str) -> None:
    if not takes_images(model.media):
        problem = "is an image, but the model is not served with a vision tower"
        cause = model.why_no_images
        raise invalid(param, f"{problem}: {cause}" if cause else problem)


def take_images(request: Request, model: ModelInfo) -> None:
    """Move the messages' images to `request.media`. Each leaves an empty part behind."""
    places, has_own = [], bool(request.media)
    for index, message in enumerate(request.messages):
        if (parts := message.parts) and message.content:
            raise invalid(f"messages[{index}].parts", "cannot be given along with content")
        for number, part in enumerate(parts[:]):
            if part.HasField("image"):
                check_takes_images(model, f"messages[{index}].content[{number}]")
                places.append(part.image)
    images = [image for image in places if image.WhichOneof("source")]
    if places and not (images or has_own or request.multimodal_embedding):
        raise invalid("messages", "has an image part that needs multimodal_embedding or media")
    if images and has_own:
        raise invalid("media", "cannot be given along with images in the messages")
    for image in images:
        request.media.append(image)
        image.Clear()


def with_image_text(prompt: str, info: MediaInfo) -> str:
    """Replace each image's marker as the model's processor would, unless that has been done.

    It comes before tokenizing, since the new text may join its neighbours in one token.
    """
    if not info.HasField("image_text") or (own := info.image_text).placeholder in prompt:
        return prompt
    return prompt.replace(own.marker, own.before + own.placeholder + own.after)


def marked_text(message: ChatMessage) -> str:
    """The message's text, with a marker for each image. Adjacent text parts get a line each."""
    if not message.parts:
        return message.content
    runs = itertools.groupby(message.parts, lambda part: part.HasField("image"))
    return "".join(
        _MARK * len(list(run)) if are_images else "\n".join(part.text for part in run if part.text)
        for are_images, run in runs
    )


def has_images(message: dict[str, Any]) -> bool:
    return _MARK in (message["content"] or "")


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its content as a list of parts, which some vision templates require."""
    parts = []
    for index, text in enumerate(message["content"].split(_MARK)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}
