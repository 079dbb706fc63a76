"""What drafts gain or lose, against an engine that has none. Exits with 1 if a target is missed.

The engines share one process and one copy of the model, and take turns every few steps. So a
machine whose speed drifts slows them alike.
"""

import argparse
import sys
import time
from pathlib import Path

from report import Targets, describe_machine
from transformers import PreTrainedTokenizerFast
from turns import Contender, make_engine, race

from splitserve.core.utils import machine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import load_model

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))

_LICENSE = (Path(__file__).parents[1] / "LICENSE").read_text()
_CLAUSE = " ".join(_LICENSE[_LICENSE.index("Subject to the terms") :].split()[:100])
_CODE = '''def average_price(orders):
    """The mean price of the orders that have been paid."""
    paid = [order for order in orders if order.status == "paid"]
    if not paid:
        raise ValueError("There is no paid order to take the mean of.")
    total = sum(order.price * order.quantity for order in paid)
    count = sum(order.quantity for order in paid)
    return round(total / count, 2)
'''
_NOTE = (
    "The commitee met on Tuesday to discuss the new library. Several members said that the "
    "building should open before the winter, but the architect explained that the roof would not "
    "be finished untill March. After a long debate, they agreed to rent two rooms in the town hall "
    "for the most popular books, and to meet again when the builders have sent there next report."
)
COPYING = {
    "Editing code": "Rename the function to mean_price, and print the code.\n\n"
    f"```python\n{_CODE}```",
    "Editing prose": f"Correct the spelling in this text, and change nothing else.\n\n{_NOTE}",
    "Quoting": f'Repeat this text exactly, word for word.\n\n"{_CLAUSE}"',
}
_TOPICS = "tides vaccines rainbows volcanoes compilers inflation sleep bridges".split()  # noqa: SIM905
_OPENINGS = (
    "Explain {} to a child.",
    "Write a story about {}.",
    "What is new in {}?",
    "Why study {}?",
)
CHAT = [opening.format(topic) for topic in _TOPICS for opening in _OPENINGS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=machine.num_cores())
    parser.add_argument("--fixed", type=int, metavar="N", help="Always draft N tokens.")
    options = parser.parse_args()
    print(f"{options.threads} threads on {describe_machine()}")

    kernels, checkpoint = select_kernels("auto", options.threads), find_checkpoint(TARGET)
    model, draft = (load_model(find_checkpoint(name), kernels) for name in (TARGET, DRAFT))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    fixed = f", adaptive_draft_len: no, max_draft_len: {options.fixed}" if options.fixed else ""
    start = time.perf_counter()
    engines = {
        "None": make_engine(model),
        "NGram": make_engine(model, f"speculative_config={{decoding_type: NGram{fixed}}}"),
        "135M": make_engine(
            model.with_draft(draft),
            f"speculative_config={{decoding_type: DraftTarget, speculative_model: {DRAFT}{fixed}}}",
        ),
    }
    print(f"The engines started in {time.perf_counter() - start:.1f} s.")

    def request(text: str, max_tokens: int, temperature: float) -> EngineRequest:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        end_ids = frozenset([tokenizer.eos_token_id])
        return EngineRequest(prompt, max_tokens, SamplingParams(temperature), end_ids=end_ids)

    targets = Targets()

    def measure(title: str, batches: list[list[str]], length: int, temperature: float = 0) -> None:
        contenders = {name: Contender(engine) for name, engine in engines.items()}
        for texts in batches:
            requests = [request(text, length, temperature) for text in texts]
            states = race(dict.fromkeys(contenders.values(), requests))
            answers = [[s.sequences[0].token_ids for s in own] for own in states.values()]
            assert all(each == answers[0] for each in answers), "a draft changed an answer"
        base = contenders.pop("None")
        print(
            f"{title}: {base.num_tokens} tokens at {base.tokens_per_s:.1f} tokens/s with no draft"
        )
        for name, each in contenders.items():
            ratio, what = each.tokens_per_s / base.tokens_per_s, f"{title}, {name}"
            kept = f"{each.num_accepted} of {each.num_drafted} draft tokens were kept"
            print(
                f"{what}: {kept}. With the prompts' time, {base.total_s / each.total_s:.2f} times."
            )
            targets.at_least(what, ratio, 2 if title in COPYING and name == "NGram" else 0.95, "x")

    for title, text in COPYING.items():
        measure(title, [[text]], 160)
    measure("Open chat", [[text] for text in CHAT[::9]], 128)
    measure("Open chat at temperature 0.8", [[text] for text in CHAT[::15]], 128, 0.8)
    measure("32 streams", [CHAT], 64)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
