"""Other servers' ways to ask for what we have, put into our own fields, in place."""

from ...text.chat import thinking_switches
from ..common.bodies import Body, ChatBody, Conversation, JsonSchema
from ..common.extra_fields import refuse_if_set, refuse_unsupported


def fold_aliases(body: Body) -> None:
    if body.detokenize is False:  # TensorRT-LLM's way to ask for them
        body.return_token_ids = True
    if (form := body.response_format) and form.type.startswith("json"):
        if form.definition is not None and form.json_schema is None:
            form.type, form.json_schema = "json_schema", JsonSchema(schema=form.definition)
        elif form.type == "json":
            form.type = "json_schema"
    if isinstance(body, ChatBody):
        fold_reasoning_options(body)
        if body.reasoning and body.reasoning.exclude:
            body.include_reasoning = False


def fold_reasoning_options(body: Conversation) -> None:
    """An effort in one of them wins over `reasoning_effort`, and the template's kwargs over all."""
    refuse_if_set(body, "task")  # SGLang's, which asks for a label in place of any reasoning
    effort = is_on = None
    if (reasoning := body.reasoning) is not None:  # SGLang's and OpenRouter's
        refuse_unsupported(reasoning, "reasoning.")
        effort, is_on = reasoning.effort, reasoning.enabled
    if (thinking := body.thinking) is not None:  # TensorRT-LLM's, Kimi's and DeepSeek's
        refuse_if_set(thinking, "budget_tokens", path="thinking.")
        effort, is_on = thinking.effort or effort, thinking.type != "disabled"
    if effort is not None:
        body.reasoning_effort = effort
    if is_on is not None and effort != "none":
        body.chat_template_kwargs = thinking_switches(is_on) | (body.chat_template_kwargs or {})
