"""The Responses API, prefills, and answers of a given form, through the official clients."""

import json
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest
import trl

from mcore_rl import Renderer, Sampler
from mcore_rl.inference.engine import Sampling
from mcore_rl.recipe import load_recipe
from mcore_rl.rollout.task import Task
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.tokenizer import write_tokenizer
from tests.data.helpers import assistant, user, write_jsonl
from tests.support.families import FAMILIES
from tests.support.scripted import ACTING, AGENTS, CALL, assert_trained_as_sampled
from tests.support.user_agents import TOOLS

FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}
FORM = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


def respond(given, stream=False, **fields):
    responses = openai.OpenAI(**vars(given)).responses
    if not stream:
        return responses.create(model="policy", **fields)
    with responses.stream(model="policy", **fields) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text == events.get_final_response().output_text
        return events.get_final_response()


def chat(given, messages=None, **fields):
    create = openai.OpenAI(**vars(given)).chat.completions.create
    return create(model="policy", messages=messages or [user("Go")], **fields).choices[0].message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_a_call_and_its_answer_are_one_sample_with_the_prompt_of_a_chat(scripted, stream, stored):
    def agent(given):
        common = {"stream": stream, "tools": FLAT_TOOLS, "instructions": "Be brief."}
        first = respond(given, input="12*10", **common)
        thought, call = first.output
        assert (thought.content[0].text, json.loads(call.arguments)) == ("Hm.", {"expression": "12*10"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "120"}
        again = {"input": [user("12*10"), *first.output, result]}
        last = respond(given, **common, **({"previous_response_id": first.id, "input": [result]} if stored else again))
        return last.output_text == "120" and last.usage.output_tokens > 0

    (episode,), asked = scripted(agent, "rollout.agent_history=template")
    assert (episode.reward, len(episode.samples)) == (1, 1)
    assert_trained_as_sampled(episode, asked)
    assert scripted.renderer.decode(asked[0].prompt).endswith("Be brief.\nuser\n12*10\nassistant\n<think>\n")


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_on_its_default_model_with_an_mcp_server(scripted, stream):
    (episode,), asked = scripted(f"{AGENTS}:with_mcp", stream=stream)
    assert (episode.reward, len(episode.samples), len(asked)) == (1, 1, 2)
    assert_trained_as_sampled(episode, asked)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "not found"),
        ({"tools": [{"type": "web_search"}]}, "hosted tool web_search"),
        ({"background": True}, "cannot honour background"),
        ({"truncation": "auto"}, "cannot honour truncation"),
        ({"include": ["message.output_text.logprobs"]}, "cannot include"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "thing"}}}}, "cannot follow"),
    ],
)
def test_what_cannot_be_honoured_is_refused(scripted, fields, message):
    def agent(given):
        with pytest.raises(openai.APIStatusError, match=message):
            respond(given, input="Go", **fields)
        assert respond(given, input="Go", max_output_tokens=2).status == "incomplete"

    assert len(scripted(agent)[1]) == 1


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_prefill_is_context_and_the_answer_goes_on_from_it(scripted, api):
    messages = [user("Go"), assistant("It is")]

    def agent(given):
        if api == "openai":
            text = chat(
                given, messages, extra_body={"continue_final_message": True, "add_generation_prompt": False}
            ).content
        else:
            text = (
                anthropic.Anthropic(**vars(given))
                .messages.create(model="policy", messages=messages, max_tokens=99)
                .content[0]
                .text
            )
        chat(given, [user("Go"), assistant("It is" + text), user("More")])
        return text == " 120"

    (episode,), asked = scripted(agent, script=lambda _: " 120")
    served = scripted.renderer.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert (episode.reward, len(episode.samples), asked[0].prompt) == (1, 1, served)
    assert_trained_as_sampled(episode, asked)


def test_without_parallel_calls_the_second_is_neither_returned_nor_trained(scripted):
    second = "\n" + CALL.partition("</think>\n\n")[2].replace("12*10", "7")

    def agent(given):
        return len(chat(given, tools=TOOLS, parallel_tool_calls=False).tool_calls)

    (episode,), _ = scripted(agent, script=lambda _: CALL + second)
    (sample,) = episode.samples
    assert (episode.reward, scripted.renderer.decode(sample.tokens[sample.loss_mask], keep_special=True)) == (1, CALL)


def test_the_reasoning_before_a_constrained_answer_is_trained_and_the_answer_is_not(scripted):
    def script(context):
        return '{"sure": true}' if context.endswith("</think>") else "Hm.\n</think>\n\nignored"

    (episode,), asked = scripted(
        lambda given: json.loads(chat(given, response_format=FORM).content)["sure"], script=script
    )
    (sample,) = episode.samples
    assert scripted.renderer.decode(sample.tokens[sample.loss_mask], keep_special=True) == "Hm.\n</think>"
    assert [bool(one.sampling.constraint) for one in asked] == [False, True]
    assert (episode.reward, episode.constrained_tokens) == (1, len(asked[1].tokens))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A toy with the published template, and its control tokens."""
    from transformers import AutoTokenizer

    write_tokenizer(folder := tmp_path_factory.mktemp("gpt-oss"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / "gptoss.jinja").read_text()
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>", tokenizer.chat_template), special_tokens=True)
    config = FAMILIES["gpt-oss"] | {"max_position_embeddings": 8192}
    config["rope_scaling"] = config["rope_scaling"] | {"original_max_position_embeddings": 1024}
    write_toy(folder, config, noisy=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("thought", ["<|channel|>analysis<|message|>Hm.<|end|>", ""])
def test_gpt_oss_reasons_freely_if_it_chooses_to_and_then_follows_the_schema(scripted, gpt_oss, thought):
    from xgrammar import Grammar
    from xgrammar.testing import _is_grammar_accept_string

    renderer = Renderer.load(gpt_oss, load_recipe().data)
    answer = "<|start|>assistant" * bool(thought) + '<|channel|>final<|message|>{"sure": true}'

    def script(context):
        said = context.rpartition("<|start|>assistant")[2]
        return re.findall(r"<\|\w+\|>|.", (thought + answer).removeprefix(said))

    (episode,), asked = scripted(
        lambda given: json.loads(chat(given, response_format=FORM).content)["sure"], script=script, renderer=renderer
    )
    trained = "".join(renderer.decode(one.tokens[one.loss_mask], keep_special=True) for one in episode.samples)
    assert (trained, episode.reward, episode.constrained_tokens) == (thought, 1, len(asked[-1].tokens))
    grammar = Grammar.from_structural_tag(asked[-1].sampling.constraint["structural_tag"])
    accepts = partial(_is_grammar_accept_string, grammar)
    assert accepts(answer) and not accepts(answer.replace("true", "1")) and not accepts('{"sure": true}')


@pytest.mark.full
@pytest.mark.parametrize("family", ["Qwen3.5", "gpt-oss"])
def test_real_vllm_follows_a_schema_and_a_forced_tool(toys, gpt_oss, tmp_path, family):
    (tmp_path / "acting.py").write_text("from tests.support.scripted import acting")
    settings = [
        f"model.path={gpt_oss if family == 'gpt-oss' else toys('short')}",
        f"rollout.agent={tmp_path}/acting.py:acting",
        f"data.cache_dir={tmp_path}",
    ]
    recipe = load_recipe(None, [*settings, "rollout.max_new_tokens=3000", "data.enable_thinking=false"])
    parameters = {
        "type": "object",
        "properties": {"way": {"type": "string", "enum": ["up", "down"]}},
        "required": ["way"],
    }
    tools = [
        {"type": "function", "function": {"name": name, "description": name, "parameters": parameters, "strict": True}}
        for name in ("go", "look")
    ]

    def agent(given):
        jsonschema.validate(json.loads(chat(given, response_format=FORM).content), SCHEMA)
        text = {"format": {"type": "json_schema"} | FORM["json_schema"]}
        jsonschema.validate(json.loads(respond(given, input="Go", text=text).output_text), SCHEMA)
        (call,) = chat(given, tools=tools, tool_choice={"type": "function", "function": {"name": "look"}}).tool_calls
        assert call.function.name == "look" and json.loads(call.function.arguments)["way"] in ("up", "down")
        either = chat(given, tools=tools, response_format=FORM, parallel_tool_calls=False)
        assert either.tool_calls or "sure" in json.loads(either.content)
        chat(given, [user("Free")], max_tokens=5)
        return 1

    ACTING.append(agent)
    with Sampler(recipe) as sampler, ExitStack() as stack:
        task = Task(recipe.rollout, recipe.reward)
        prompts = task.load_prompts(
            str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?"}])), sampler.renderer, recipe.data
        )
        worker = task.worker(sampler.pool, sampler.renderer, recipe.data, stack)
        # A grammar allows any amount of white space, and a random model may write that for ever.
        bias = dict.fromkeys(sampler.renderer.encode(" \t\r\n \n\n").ids, -80.0)
        bias |= dict.fromkeys(sampler.renderer.encode("\n").ids, -40.0)  # where it needs some, only this ends it
        (episode,) = sampler.loop.wait(worker.group(prompts[0], 1, Sampling(logit_bias=bias), [0]))
    assert (
        episode.turn_lengths[:4] == [0] * 4 and [one.num_targets for one in episode.samples] == episode.turn_lengths[4:]
    )
