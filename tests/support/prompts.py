"""Twenty varied prompts for the real model, from one token to two thousand."""

from pathlib import Path

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()

_SHORT = [
    "The",
    "Once upon a time, in a village by the sea,",
    "def quicksort(items):\n    ",
    "Q: What is 17 times 3?\nA:",
    "La capitale de la France est",
    "Der schnelle braune Fuchs springt über",
    "今天的天气很好，我们一起去",
    "🙂 🙃 🙂 🙃 🙂",
    '{"name": "Ada", "languages": [',
    "SELECT name, count(*) FROM orders WHERE",
    "a\n\n1. b\n\n2.",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "# Installing\n\nRun the following command:\n\n```",
]


def varied_prompts(encode):
    numbers = encode(", ".join(str(7 * n) for n in range(400)))
    code = encode("".join(f"def add_{n}(x):\n    return x + {n}\n\n\n" for n in range(100)))
    prose = encode(LICENSE)
    long = [prose[:32], prose[300:333], code[:257], numbers[:511], code[:700], prose[900:1924]]
    prompts = [*map(encode, _SHORT), *long, prose[:2000]]
    assert len(prompts) == 20
    assert (min(map(len, prompts)), max(map(len, prompts))) == (1, 2000)
    return prompts
