"""Every published template of our families that TRL ships, beside the prompts that vLLM's server builds."""

import json
import re
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import trl
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.hf import HfRenderer

from mcore_rl.data.dataset import load_chats, load_prompts, preference_loader
from mcore_rl.data.encoding import qwen4
from mcore_rl.data.renderer import Renderer
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig, RolloutConfig, load_recipe
from mcore_rl.rollout.agents.serving import read_request
from mcore_rl.rollout.episode.parser import Call, Parsers
from tests.data.helpers import assistant, chat, marked, system, targets, user, write_jsonl

FOLDER = Path(trl.__file__).with_name("chat_templates")
OURS = r"(qwen3|llama3|nemotron|lfm2|deepseekv3|deepseek_r1|smollm)(?!.*training).*"
TEMPLATES = [*sorted(path.stem for path in FOLDER.glob("*.jinja") if re.fullmatch(OURS, path.stem)), "qwen4"]
KIMI = """{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>
{%- if m.role == 'tool' %}## Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}
{{- '<|tool_call_argument_begin|>' }}{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}
{{- '<|tool_calls_section_end|>' }}{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": PARAMETERS}}]


def template_of(name):
    return {"kimi": KIMI, "qwen4": qwen4.TEMPLATE}.get(name) or (FOLDER / f"{name}.jinja").read_text()


def calling(*cities):
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
    calls = [{"id": city, "type": "function", "function": one} for city, one in zip(cities, functions, strict=True)]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def renderers(renderer, tmp_path_factory):
    """The toy's vocabulary, with the template's own control tokens."""

    @cache
    def load(name):
        tokenizer = deepcopy(renderer.tokenizer)
        tokenizer.chat_template = template_of(name)
        tokenizer.add_tokens(re.findall(r"<[|\uff5c][^<> ]*[|\uff5c]>", tokenizer.chat_template), special_tokens=True)
        # vLLM keeps what it learns by the name, and asks the Hub about one that is no folder.
        tokenizer.bos_token, tokenizer.name_or_path = "<|endoftext|>", str(tmp_path_factory.mktemp(name))
        return Renderer(tokenizer)

    return load


@pytest.fixture(scope="module")
def served(toys):
    """What vLLM's renderer makes of a request."""
    model = ModelConfig(str(toys("qwen3")), dtype="float32")

    def prompt(renderer, **body):
        request, server = ChatCompletionRequest(**deepcopy(body)), object.__new__(HfRenderer)
        vars(server).update(model_config=model, tokenizer=renderer.tokenizer, chat_template_config=None)
        vars(server)["use_unified_vision_chunk"] = False
        tools = [tool.model_dump() for tool in request.tools] if request.tools else None
        params = server.resolve_chat_params(
            request.build_chat_params(), template_kwargs={"tools": tools, "tokenize": False}
        )
        return server.render_messages(request.messages, params)[1]["prompt"]

    return prompt


@pytest.fixture
def load(tmp_path, data):
    return lambda loader, row, renderer: loader(str(write_jsonl(tmp_path / "row.jsonl", [row])), renderer, data)


def switch(on):
    return {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_request_and_a_row_get_the_prompt_that_vllm_builds(renderers, served, load, name):
    renderer = renderers(name)
    history = [system("Be brief."), user(parts("12", "34")), assistant("46", reasoning_content="Add."), user("Why?")]
    billed = [system(parts("x-anthropic-billing-header: cch=1\nBe brief.")), {"role": "developer", "content": "Now."}]
    requests = [{"messages": history} | switch(on) for on in (True, False)] + [{"messages": [*billed, user("Hi")]}]
    if renderer.dialect.calls and not renderer.dialect.calls.arguments_as_text:  # vLLM fails on DeepSeek's own template
        result = {"role": "tool", "tool_call_id": "Oslo", "content": parts("Snow", "Wind")}
        requests.append({"messages": [user("Oslo?"), calling("Oslo"), result], "tools": TOOLS})
    for body in requests:
        request = read_request(ChatCompletionRequest(**deepcopy(body)), renderer)
        assert renderer.render(request.messages, request.tools, request.thinking, prompt=True) == served(
            renderer, **body
        )
    for body in requests[:2]:
        assert renderer.decode(load(load_prompts, body, renderer)[0].tokens, True) == served(renderer, **body)


@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_and_the_answer_are_trained_behind_the_served_prompt(renderers, served, load, name):
    renderer, question = renderers(name), [user("Sum?")]
    thinks = "think>" in renderer.tokenizer.chat_template
    forms = [
        assistant("<think>Add.</think>46"),
        assistant("46", reasoning_content="Add."),
        assistant("46", thinking="Add."),
    ]
    for turn in [assistant("46"), *(forms if thinks else ())]:
        ((sample,),), reasons = load(load_chats, chat(*question, turn), renderer), turn != assistant("46")
        (target,), text = targets([sample], renderer), renderer.decode(sample.tokens, True)
        prompt = served(renderer, messages=question, **switch(reasons))
        assert text.startswith(prompt) and text[len(prompt) :].lstrip("\n").startswith(target.lstrip("\n"))
        written = re.sub(r"\s", "", prompt.rpartition("Sum?")[2] + target).removesuffix(renderer.end_of_turn)
        assert target.endswith(renderer.end_of_turn) and written.endswith("<think>Add.</think>46" if reasons else "46")
        assert written.count("<think>") <= written.count("</think>") <= 1


@pytest.mark.parametrize("name", [*TEMPLATES, "kimi"])
def test_a_call_that_is_trained_is_read_back_or_the_row_is_refused(renderers, load, name):
    renderer = renderers(name)
    row = chat(system("Call weather."), user("Oslo?"), calling("Oslo"), tools=TOOLS)
    # These three look for calls only beside a null content, which transformers removes.
    if "tool_calls" not in renderer.tokenizer.chat_template or name in (
        "deepseek_r1_distill",
        "deepseek_r1_distill_v2",
        "deepseekv3_v3",
    ):
        with pytest.raises(UserError, match="the template leaves out"):
            load(load_chats, row, renderer)
        return
    (target,) = targets(load(load_chats, row, renderer)[0], renderer)
    (call,) = Parsers(renderer, RolloutConfig())[TOOLS].calls(
        target.rpartition("</think>")[2].removesuffix(renderer.end_of_turn)
    )[1]
    assert call == Call("weather", {"city": "Oslo"}, "functions.weather:0" if name == "kimi" else None)


def test_results_follow_the_order_of_their_calls(renderers, load):
    results = [{"role": "tool", "tool_call_id": city, "content": f"Sun in {city}"} for city in ("Rome", "Oslo")]
    row = chat(user("Both?"), calling("Oslo", "Rome"), *results, assistant("Yes"), tools=TOOLS)
    text = marked(load(load_chats, row, renderers("kimi"))[0][0], renderers("kimi"))
    assert re.findall(r"Return of (\S+) Sun in (\w+)", text) == [
        ("functions.weather:0", "Oslo"),
        ("functions.weather:1", "Rome"),
    ]


def test_a_templates_variables_come_from_the_recipe_a_row_or_a_request(renderers, served, load, toy_folder):
    plain, question = renderers("qwen3_8"), [user("Sum?")]
    low = served(plain, messages=question, reasoning_effort="low")
    assert low != served(plain, messages=question)
    given = {"chat_template": str(FOLDER / "qwen3_8.jinja"), "chat_template_kwargs": {"reasoning_effort": "low"}}
    by_recipe = load(load_prompts, chat(*question), Renderer.load(toy_folder, DataConfig(**given)))
    by_row = load(load_prompts, chat(*question, chat_template_kwargs={"reasoning_effort": "low"}), plain)
    assert plain.decode(by_recipe[0].tokens, True) == plain.decode(by_row[0].tokens, True) == low
    request = read_request(ChatCompletionRequest(messages=question, reasoning_effort="low"), plain)
    assert plain.with_options(request.options).render(question, None, request.thinking, prompt=True) == low
    for name in ("reasoning_efort", "chat_template"):
        with pytest.raises(UserError, match=f"no variable '{name}'"):
            Renderer.load(toy_folder, DataConfig(**given | {"chat_template_kwargs": {name: "low"}}))


def test_a_pair_in_which_one_answer_reasons_has_one_prompt(renderers, load):
    renderer, row = renderers("qwen3_5_think"), {"prompt": "Sum?", "chosen": "<think>Add.</think>46", "rejected": "45"}
    ((chosen,), _), ((rejected,), _) = load(preference_loader(load_recipe().preference), row, renderer)[0]
    assert marked(chosen, renderer).partition("«")[0] == marked(rejected, renderer).partition("«")[0]
