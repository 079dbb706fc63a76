"""Each family through a real hand-off, against transformers in float32."""

import functools

import many_workers
import published
import pytest
import tiny
import variants
from fleets import TRANSPORT, Worker, context_only, generation_only, make_request
from phases import ROLES, serving
from prompts import LICENSE
from tokenizers import Tokenizer

from splitserve.models.config.checkpoint import find_checkpoint

GPT2 = "openai-community/gpt2"
FAMILIES = [family for family in variants.FAMILIES | variants.HYBRIDS if family != "gpt2"]
NAMES = [*FAMILIES, "awq"]
PROMPT_LENGTH = 4 * variants.WINDOW + 5
NUM_NEW_TOKENS = 8


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each name, what we serve and what transformers reads."""
    same = {name: variants.folder_of(name) for name in FAMILIES}
    source = variants.write(tmp_path_factory.mktemp("plain"), "mixtral", intermediate_size=96)
    quantized = published.quantize(
        tiny.write_tokenizer(source), tmp_path_factory.mktemp("q"), "awq"
    )
    return {name: (folder, folder) for name, folder in same.items()} | {"awq": quantized}


@pytest.fixture(scope="module")
def generate(folders):
    with serving({name: folders[name][0] for name in NAMES}) as generate:
        yield generate


def check_hand_off(context, generation, folder, prompt):
    request = make_request(prompt, NUM_NEW_TOKENS)
    params = context(context_only(request)).context_phase_params
    result = generation(generation_only(request, params))
    assert result.perf_metrics.transport == TRANSPORT

    token_ids = list(result.output_token_ids)
    logits = variants.their_logits(folder, (*prompt, *token_ids[:-1]))[-NUM_NEW_TOKENS:]
    expected = logits.log_softmax(dim=-1).max(dim=-1)
    assert token_ids == expected.indices.tolist()
    assert list(result.log_probs) == pytest.approx(expected.values.tolist(), abs=1e-4)
    return result


@pytest.mark.parametrize("name", NAMES)
def test_a_family_matches_transformers_through_a_hand_off(folders, generate, name):
    phases = [functools.partial(generate, role, name) for role in ROLES]
    check_hand_off(*phases, folders[name][1], tiny.random_prompt(PROMPT_LENGTH, seed=1))


def test_only_the_open_chunk_of_chunked_attention_is_pulled(folders, generate):
    phases = [functools.partial(generate, role, "llama4_text") for role in ROLES]
    result = check_hand_off(*phases, folders["llama4_text"][1], tiny.random_prompt(165, seed=2))
    block_bytes = 32 * 2 * 2 * 16 * 4  # of a layer: tokens, keys and values, heads, elements, bytes
    # The global layer has six blocks. The two chunked ones need the sixth, from token 160 on.
    assert result.perf_metrics.kv_cache_size == (6 + 2 * 1) * block_bytes


@pytest.mark.system
def test_the_published_gpt2_matches_transformers_through_a_hand_off():
    folder = find_checkpoint(GPT2).folder
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(LICENSE).ids[300:400]
    with (
        Worker("context", folder, *many_workers.SETS) as context,
        Worker("generation", folder, *many_workers.SETS) as generation,
    ):
        check_hand_off(context.ready().generate, generation.ready().generate, folder, prompt)
