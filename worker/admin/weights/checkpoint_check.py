"""Checks that a new checkpoint has the served tokenizer, chat template and sampling defaults."""

import filecmp
from dataclasses import replace

from tokenizers import Tokenizer

from splitserve.v1.inference_pb2 import ModelInfo

from ....core.utils.errors import SetupError, first_line
from ....models.config.checkpoint import Checkpoint
from ....models.config.generation_config import SAMPLING_KEYS, end_token_ids

_TOKENIZER = "tokenizer.json"


class CheckpointCheck:
    """An update keeps those files. Weights trained with others would misread prompts, or run on."""

    def __init__(self, served: Checkpoint, info: ModelInfo) -> None:
        self._tokenizer_file = served.path_of(_TOKENIZER)
        self._vocab_size = info.vocab_size
        self._end_ids = set(info.eos_token_ids)
        self._defaults = served.generation_config()
        self._template = _chat_template(served)
        self._tokenizer_folder = served.tokenizer_folder

    def check(self, new: Checkpoint) -> None:
        """Raises `SetupError`. Trainers often save only weights, so what it leaves out is fine."""
        new = replace(new, tokenizer_folder=self._tokenizer_folder)  # the setting stands for all
        self._check_tokens(new)
        if difference := self._find_difference(new):
            raise SetupError(
                f"{new.name} has {difference}, and an update keeps the served model's. Restart the "
                "fleet on it, or to keep them, update from a folder that does not state its own."
            )

    def _find_difference(self, new: Checkpoint) -> str | None:
        if added := set(end_token_ids(new, self._vocab_size)) - self._end_ids:
            return f"other end tokens (eos_token_id {min(added)})"
        if _chat_template(new) not in (None, self._template):
            return "another chat template"
        stated = new.read_json_if_any("generation_config.json")
        for key in (*SAMPLING_KEYS, "suppress_tokens"):
            if stated.get(key) not in (None, self._defaults.get(key)):
                return f"other sampling defaults ({key} in generation_config.json)"
        return None

    def _check_tokens(self, new: Checkpoint) -> None:
        own, path = self._tokenizer_file, new.path_of(_TOKENIZER)
        if not (own.is_file() and path.is_file()) or filecmp.cmp(own, path, False):
            return
        try:
            ours, theirs = (Tokenizer.from_file(str(each)) for each in (own, path))
        except Exception as error:  # tokenizers has no type of its own
            raise SetupError(f"Cannot read {path}: {first_line(error)}") from None
        for token, token_id in theirs.get_vocab().items():
            if (served := ours.id_to_token(token_id)) not in (None, token):
                problem = f"its token {token_id} is {token!r}, and the served one's is {served!r}"
                raise SetupError(f"{new.name} has another tokenizer: {problem}.")


def _chat_template(checkpoint: Checkpoint) -> str | None:
    """The default template. transformers saves a file, but also reads tokenizer_config.json."""
    if (file := checkpoint.path_of("chat_template.jinja")).is_file():
        return file.read_text("utf-8", "replace")
    stated = checkpoint.read_json_if_any("tokenizer_config.json").get("chat_template")
    if isinstance(stated, list):
        return next((each["template"] for each in stated if each["name"] == "default"), None)
    return stated
