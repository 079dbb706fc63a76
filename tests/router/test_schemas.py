"""A forced tool takes any schema: what can be enforced is, and no fitting call is ruled out."""

import asyncio
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
import tiny
from llguidance import LLMatcher
from pydantic import BaseModel, Field
from reply_formats import FORMATS, write_tokenizer_of

from splitserve.client.options import make_request
from splitserve.core.utils.errors import RequestError, invalid
from splitserve.router.text import tools
from splitserve.router.text.schemas.parts import Document, arguments_of
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.tagged_values import is_bare, words_of
from splitserve.v1.inference_pb2 import END_ID, ModelInfo, Result
from splitserve.worker.requests.grammars import _index_vocabulary

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
CLOSED = {"properties": {"n": INTEGER}, "required": ["n"], "additionalProperties": False}


class Model:
    """The router's side and the worker's, for one format."""

    def __init__(self, folder, name):
        tags_are = "added" if name in ("glm45", "gemma4") else "spelled out"
        files, tool_parser = write_tokenizer_of(name, folder, tags_are)
        self.tokenizer, self.form = Tokenizer(files, None, tool_parser=tool_parser), FORMATS[name]
        info = ModelInfo(vocab_size=tiny.VOCAB_SIZE, eos_token_ids=[tiny.EOS])
        definition = json.loads((folder / "tokenizer.json").read_text())
        self.vocabulary = _index_vocabulary(definition, info)
        self.is_tagged = hasattr(self.form, "value_end")

    def force(self, schema, strict=False):
        offered = [{"name": "f", "parameters": schema, "strict": strict}]
        options = {"tools": offered, "tool_choice": "required", "parallel_tool_calls": False}
        self.schema, self.request = schema, make_request([1], options)
        asyncio.run(tools.enforce_choice_async(self.request, self.tokenizer))
        self.matcher = LLMatcher(self.vocabulary, self.request.guided_decoding_params.ebnf)
        assert not self.matcher.get_error(), schema

    def delivers(self, arguments):
        """Whether the grammar allows this call. If so, the parser must read it as it was meant."""
        written = dict(arguments)
        if self.is_tagged:
            schemas, _, others = arguments_of(Document(self.schema))
            for key, value in arguments.items():
                own = schemas.get(key, others or TEXT)
                if not isinstance(own, dict) or not (is_bare(own) or words_of(own)):
                    written[key] = json.dumps(value, ensure_ascii=False)
        text = self.form.write([("f", written)])
        if self.form.dialect.raw_quotes:  # which only a plain schema allows
            text = text.replace(
                self.form.write_arguments(written), json.dumps(written, ensure_ascii=False)
            )
        token_ids = self.tokenizer.encode(text + "<eos>", False)
        if self.matcher.validate_tokens(token_ids) < len(token_ids):
            return False
        assert self.read(token_ids) == arguments
        return True

    def read(self, token_ids):
        result = Result(output_token_ids=token_ids, finish_reason=END_ID, is_sequence_final=True)
        SequenceText(TextRules(self.request, self.tokenizer), "0").complete(result)
        (call,) = result.tool_calls
        return json.loads(call.arguments)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """GLM's tags are tokens for one of its formats, and spelled out for the other."""
    return {name: Model(tmp_path_factory.mktemp("tokenizer"), name) for name in FORMATS}


@pytest.fixture
def each_kind(models):
    """Formats differ in their arguments only by whether those are JSON, tagged or keyed."""
    return models["hermes"], models["qwen3_coder"], models["gemma4"]


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("uniqueItems", {"type": "array", "items": TEXT, "uniqueItems": True}, ["a"], [1]),
        (
            "propertyNames",
            {"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}},
            {"ab": 1},
            {"A": 1},
        ),
        ("not", TEXT | {"not": {"const": ""}}, "1", 1),
        ("pattern", TEXT | {"pattern": "^(?!-)[a-z-]+$"}, "a-b", "A"),
        ("format", TEXT | {"format": "uri-reference"}, "../a", None),
        ("format", TEXT | {"format": "binary", "maxLength": 2}, "12", "123"),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "1"),
        ("patternProperties", CLOSED | {"patternProperties": {"^n$": INTEGER}}, {"n": 1}, {}),
        (
            "patternProperties",
            CLOSED | {"patternProperties": {"a": INTEGER, "b": TEXT}},
            {"n": 1, "b": ""},
            {"n": 1, "a": None},
        ),
        ("minProperties", {"properties": {"b": TEXT, "c": TEXT}, "minProperties": 2}, 1, {"b": 1}),
        ("minimum", INTEGER | {"minimum": -1e300, "maximum": 1e300}, 2**64, 1.5),
        ("$ref", {"type": "array", "items": {"$ref": "other.json#/a"}}, [1], 1),
        ("type", {"type": "any", "enum": [1, 2]}, 1, 3),
        ("required", {"type": "array", "items": {"required": True}}, [{}], 1),
        ("if", INTEGER | {"if": {"minimum": 0}, "then": {"multipleOf": 2}}, -1, "1"),
    ],
)
def test_a_keyword_is_relaxed_or_if_strict_refused_by_name(models, keyword, schema, good, bad):
    for model in models.values():
        model.force(holding(schema))
        assert model.delivers({"a": good})
        assert not model.delivers({"a": bad}) and not model.delivers({})
        with pytest.raises(RequestError) as refusal:
            model.force(holding(schema), strict=True)
        assert refusal.value.message == (
            f"tools has the strict tool f, whose schema uses the keyword {keyword} in a way that "
            "cannot be enforced"
        )


@pytest.mark.parametrize(
    ("more", "good"),
    [
        ({"minProperties": 1}, {"n": 1}),
        ({"minProperties": 2}, {"n": 1, "m": "x"}),
        ({"required": ["m"]}, {"n": 1, "m": "1"}),
        ({"additionalProperties": TEXT}, {"n": 1, "nn": "1"}),
        ({"patternProperties": {"^x": INTEGER}}, {"n": 1, "xy": 2}),
        ({"dependentSchemas": {"n": holding(TEXT)}}, {"n": 1, "a": "x"}),
        ({"allOf": [{"propertyNames": {"pattern": "n"}}] * 2}, {"n": 1}),
        ({"anyOf": [holding(TEXT), {"required": ["n"]}]}, {"n": 1, "a": "1"}),
    ],
)
def test_any_keyword_may_stand_at_the_top(models, more, good):
    for model in models.values():
        model.force({"properties": {"n": INTEGER}} | more)
        assert model.delivers(good) and not model.delivers(good | {"n": "x"})


def test_a_tagged_format_refuses_a_strict_rule_that_spans_arguments(models):
    with pytest.raises(RequestError, match=r"strict tool f, .* minProperties .* at the top"):
        models["qwen3_coder"].force({"properties": {"n": INTEGER}, "minProperties": 1}, strict=True)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: str


class Tree(BaseModel):
    name: str
    kids: list["Tree"] = Field(description="Its own")


class Step(pydantic.RootModel[Annotated[Cat | Dog, Field(discriminator="kind")]]):
    pass


class Open(BaseModel, extra="allow"):
    name: str


FIELDS = [
    (set[str], ["a"]),
    (frozenset[Colour], ["red"]),
    (tuple[int, str], [1, "a"]),
    (dict[Colour, int], {"blue": 1}),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=1)): 1}),
    (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}),
    (dict[Annotated[str, Field(max_length=2)], Any], {"ab": [None]}),
    (bytes, "12"),
    (pathlib.Path, "a/b"),
    (re.Pattern, "a+"),
    (decimal.Decimal, "-1.50"),
    (Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2)], "12.50"),
    (complex, "1+2j"),
    (datetime.datetime, "2024-02-29T12:00:00Z"),
    (datetime.timedelta, "P1DT2H"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (pydantic.HttpUrl, "https://example.com/a"),
    (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    (pydantic.SecretStr, "true"),
    (pydantic.Base64Str, "aGk="),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, {"a": [1]}),
    (Annotated[int, Field(ge=-(2**63), lt=2**64)], 2**64 - 1),
    (Annotated[float, Field(gt=0, multiple_of=0.25)], 0.75),
    (Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)\w+\b"))], "a1"),
    (Literal[1, "a", None], None),
    (Colour | None, "red"),
    (Step, {"kind": "dog", "name": "Rex"}),
    (Tree, {"name": "a", "kids": [{"name": "b", "kids": []}]}),
]
ALL_FIELDS = pydantic.create_model("All", **{f"f{i}": (t, ...) for i, (t, _) in enumerate(FIELDS)})


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (ALL_FIELDS, {f"f{index}": value for index, (_, value) in enumerate(FIELDS)}),
        (Tree, {"name": "1", "kids": [{"name": "2", "kids": []}]}),
        (Step, {"kind": "dog", "name": "1"}),
        (Open, {"name": "1", "names": 2}),
    ],
)
def test_a_forced_tool_takes_what_pydantic_writes(models, kind, value):
    kind.model_validate(value)
    for model in models.values():
        model.force(kind.model_json_schema())
        assert model.delivers(value) and not model.delivers({})


ZOD = pathlib.Path(__file__).with_name("zod") / "schemas.jsonl"  # by write.mjs, beside it


@pytest.mark.parametrize(
    "case", list(map(json.loads, ZOD.read_text().splitlines())), ids=lambda case: case["name"]
)
def test_a_forced_tool_takes_what_zod_writes(each_kind, case):
    value, first = case["value"], next(iter(case["value"]))
    for model in each_kind:
        model.force(case["schema"])
        assert model.delivers(value)
        assert is_text(model, first) or not model.delivers(value | {first: [[]]})


def is_text(model, key):
    return model.is_tagged and is_bare(arguments_of(Document(model.schema)).schemas.get(key, {}))


def draw_value(rng, depth=2):
    match rng.randrange(4 if depth else 2):
        case 0:
            return rng.choice([None, True, 0, 1, 6, -3, 2.5])
        case 1:
            return rng.choice(["", "a", "ab", "-b", "1"])
        case 2:
            return [draw_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: draw_value(rng, depth - 1) for key in rng.sample("ab", rng.randrange(2))}


def draw_schema(rng, depth=3):
    def one():
        return draw_schema(rng, depth - 1)

    patterns = ["^a$", "a", "^(?!-).+$", r"b\b", "^[ab]*$", r"^(.)\1"]
    leaves = {
        "type": lambda: rng.sample(["null", "number", "string", "array", "object"], 3),
        "enum": lambda: [draw_value(rng) for _ in range(9)],
        "pattern": lambda: rng.choice(patterns),
        "required": lambda: [rng.choice("ab")],
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 3,
        "propertyNames": lambda: rng.choice([{"pattern": rng.choice(patterns)}, {"enum": ["a"]}]),
    } | {
        end + what: lambda: rng.randrange(3)
        for end in ("min", "max")
        for what in ("imum", "Length", "Items", "Properties")
    }
    branches = {
        **dict.fromkeys(("not", "items", "contains", "additionalProperties"), one),
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda: [one(), one()]),
        "properties": lambda: {"a": one(), "b": rng.choice([{"$ref": "#/properties/a"}, False])},
        "patternProperties": lambda: {
            key: one() for key in rng.sample(patterns, rng.randint(1, 2))
        },
    }
    if depth < 3 and rng.random() < 0.1:
        return rng.random() < 0.5
    keywords = [*leaves.items(), *(list(branches.items()) * 3 if depth else ())]
    return {keyword: draw() for keyword, draw in rng.sample(keywords, rng.randint(1, 3))}


@pytest.mark.parametrize("count", [30, pytest.param(2000, marks=pytest.mark.release)])
def test_no_value_that_a_schema_allows_is_forbidden(each_kind, count):
    rng, num_fitting, num_forbidden = random.Random(count), 0, 0
    for model in each_kind * count:
        model.force(schema := holding(draw_schema(rng)))
        validator = jsonschema.Draft202012Validator(schema)
        for value in ({"a": draw_value(rng)} for _ in range(10)):
            fits, is_delivered = validator.is_valid(value), model.delivers(value)
            assert is_delivered or not fits, (schema, value)
            num_fitting, num_forbidden = num_fitting + fits, num_forbidden + (not is_delivered)
    assert num_fitting > 100 and num_forbidden > 30


@pytest.mark.parametrize("is_apart", [False, True])
def test_key_patterns_that_match_only_listed_keys_lead_to_no_dead_end(models, is_apart):
    model, patterned = models["hermes"], {"patternProperties": {"^n$": INTEGER}}
    apart = {"allOf": [patterned | {"additionalProperties": False}, {"required": ["n"]}]}
    model.force(holding(apart if is_apart else CLOSED | patterned))
    start = model.form.write([("f", {"a": {"n": 1}})]).partition("}")[0]
    assert model.matcher.consume_tokens(model.tokenizer.encode(start, False))
    may_go_on = model.matcher.try_consume_tokens(model.tokenizer.encode(", ", False)) > 0
    model.matcher.compute_bitmask()
    assert (may_go_on, model.matcher.is_error()) == (is_apart, False)


def test_annotations_do_not_count_towards_the_grammars_limit_but_rules_do(models):
    model = models["hermes"]
    model.force(holding(INTEGER | {"description": "a" * 300_000}), strict=True)
    assert model.delivers({"a": 1})
    for schema, limit in (({"const": "a" * 300_000}, "256 KiB"), ({"title": "a" * 2**21}, "2 MiB")):
        with pytest.raises(RequestError, match=f"tools has schemas .* limit of {limit}"):
            model.force(holding(schema))


def test_deep_nesting_is_followed_to_its_end(each_kind):
    schema, good, bad = INTEGER, 1, "1"
    for _ in range(70):
        schema, good, bad = holding(schema), {"a": good}, {"a": bad}
    each_kind[0].force(schema, strict=True)
    assert each_kind[0].delivers(good) and not each_kind[0].delivers(bad)


def test_unions_that_share_their_options_do_not_multiply(models):
    def union(level):
        return {"anyOf": [{"$ref": f"#/$defs/{side}{level}"} for side in "ab"]}

    parts = {f"{side}{level}": union(level + 1) for side in "ab" for level in range(20)}
    parts |= {"a20": holding(INTEGER), "b20": holding({"type": "null"})}
    parts["b19"]["anyOf"].reverse()
    models["glm47"].force(union(0) | {"$defs": parts})
    assert [models["glm47"].delivers({"a": value}) for value in (1, None, [])] == [1, 1, 0]


def test_a_workers_complaint_about_the_tools_quotes_no_grammar(models):
    model = models["hermes"]
    model.force({})
    cause = LLMatcher.validate_grammar('start: %json {"uniqueItems": true}')
    error = tools.as_tools_error(invalid("ebnf", " ".join(cause.split())), model.request)
    assert error.message.startswith("tools ") and error.message.endswith('["uniqueItems"]')
