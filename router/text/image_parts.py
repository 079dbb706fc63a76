"""Taking the images out of chat messages, and marking their places for the template."""

import itertools
import secrets
from typing import Any

from splitserve.v1.chat_pb2 import ChatMessage
from splitserve.v1.inference_pb2 import Request

from ...core.utils.errors import invalid

# Stands for an image in a message's text while messages are rewritten. No user can guess it.
_MARK = secrets.token_hex(16)


def take_images(request: Request, takes_images: bool) -> None:
    """Move the messages' images to `request.media`. Each leaves an empty part behind."""
    places, has_own = [], bool(request.media)
    for index, message in enumerate(request.messages):
        if (parts := message.parts) and message.content:
            raise invalid(f"messages[{index}].parts", "cannot be given along with content")
        for number, part in enumerate(parts[:]):
            if part.HasField("image"):
                if not takes_images:
                    problem = "is an image, but the model is not served with a vision tower"
                    raise invalid(f"messages[{index}].content[{number}]", problem)
                places.append(part.image)
    images = [image for image in places if image.WhichOneof("source")]
    if places and not (images or has_own or request.multimodal_embedding):
        raise invalid("messages", "has an image part that needs multimodal_embedding or media")
    if images and has_own:
        raise invalid("media", "cannot be given along with images in the messages")
    for image in images:
        request.media.append(image)
        image.Clear()


def marked_text(message: ChatMessage) -> str:
    """The message's text, with a marker for each image. Adjacent text parts get a line each."""
    if not message.parts:
        return message.content
    runs = itertools.groupby(message.parts, lambda part: part.HasField("image"))
    return "".join(
        _MARK * len(list(run)) if are_images else "\n".join(part.text for part in run if part.text)
        for are_images, run in runs
    )


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its content as a list of parts, which some vision templates require."""
    parts = []
    for index, text in enumerate(message["content"].split(_MARK)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}
