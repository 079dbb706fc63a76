import json
import shutil

import pytest

from splitserve.client.options import make_request
from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.router.text.chat import render_messages
from splitserve.router.text.tokenizer import Tokenizer, read_chat_template

DEVELOPER = [{"role": "developer", "content": "{{ 7 * 7 }}"}]


def files_of(model):
    return {path.name: path.read_bytes() for path in find_checkpoint(str(model)).tokenizer_files()}


def render(model, template, **variables):
    request = make_request(DEVELOPER, {"chat_template_kwargs": variables})
    return render_messages(request, Tokenizer(files_of(model), template)).text


def test_the_developer_role_is_kept_only_for_a_template_that_knows_it(tiny_model):
    assert render(tiny_model, None) == "[system] {{ 7 * 7 }}\n[assistant] "
    assert (
        render(tiny_model, "{{ messages[0].role == 'developer' }} {{ mood }}", mood="calm")
        == "True calm"
    )


def test_a_templates_own_refusal_reaches_the_client(tiny_model):
    with pytest.raises(RequestError, match="do not fit the chat template: roles must alternate"):
        render(tiny_model, "{{ raise_exception('roles must alternate') }}")


def test_a_model_with_no_template_says_what_to_do(tiny_model):
    files = files_of(tiny_model)
    del files["chat_template.jinja"]
    with pytest.raises(RequestError, match="no chat template"):
        render_messages(make_request(DEVELOPER, {}), Tokenizer(files, None))


def test_a_chat_with_tools_gets_the_template_that_is_named_for_them(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (named := folder / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("{{ tools[0].function.name }}? {{ messages[0].content }}")
    tokenizer, hi = Tokenizer(files_of(folder), None), [{"role": "user", "content": "Hi"}]
    assert render_messages(make_request(hi, {"tools": [{"name": "f"}]}), tokenizer).text == "f? Hi"
    assert render_messages(make_request(hi, {}), tokenizer).text == "[user] Hi\n[assistant] "


def test_a_template_may_be_where_older_processors_saved_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.json").write_text('{"chat_template": "old {{ messages[0].content }}"}')
    assert render(folder, None).startswith("[system]")
    (folder / "chat_template.jinja").unlink()
    assert render(folder, None) == "old {{ 7 * 7 }}"
    (folder / "chat_template.json").write_text("[]")
    with pytest.raises(SetupError, match=r"chat_template\.json is not"):
        render(folder, None)


def test_the_setting_is_a_template_or_a_path(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ é }}", encoding="utf-8-sig")
    assert (
        read_chat_template(str(tmp_path / "chat.jinja"))
        == read_chat_template("{{ é }}")
        == "{{ é }}"
    )
    with pytest.raises(SetupError, match="chat_template"):
        read_chat_template(str(tmp_path / "absent.jinja"))


def test_a_tokenizer_without_tokenizer_json_loads_from_its_vocabulary(real_tokenizer):
    files = files_of(DEFAULT_MODEL)
    del files["tokenizer.json"]
    assert Tokenizer(files, None).encode("Hello there", True) == real_tokenizer.encode(
        "Hello there"
    )


def test_a_broken_template_or_tokenizer_is_refused_at_the_start(tiny_model):
    files = files_of(tiny_model)
    with pytest.raises(SetupError, match=r"chat_template is not valid Jinja: .* on line 2"):
        Tokenizer(files, "\n{% for %}")
    with pytest.raises(SetupError, match="Cannot read the tokenizer"):
        Tokenizer(files | {"tokenizer.json": files["tokenizer.json"][:100]}, None)


@pytest.mark.parametrize(
    "expression",
    [
        "cycler.__init__.__globals__.os.mkdir(path)",
        "(raise_exception|attr('__globals__'))['__builtins__'].open(path, 'w')",
        "'{0.__globals__[__name__]}'.format(raise_exception)",
        "messages.append(path)",
    ],
)
def test_a_template_cannot_leave_its_sandbox(tiny_model, tmp_path, expression):
    with pytest.raises(RequestError, match="unsafe"):
        render(tiny_model, "{{ " + expression + " }}", path=str(tmp_path / "escaped"))
    assert not list(tmp_path.iterdir())


def test_a_first_token_that_only_the_config_asks_for_is_added(tiny_model):
    files = files_of(tiny_model)
    plain = Tokenizer(files, None).encode("ab", True)
    config = json.loads(files["tokenizer_config.json"]) | {"add_bos_token": True}
    files["tokenizer_config.json"] = json.dumps(config | {"bos_token": "<eos>"}).encode()
    tokenizer = Tokenizer(files, None)
    assert [tokenizer.encode("ab", adds) for adds in (True, False)] == [[256, *plain], plain]
