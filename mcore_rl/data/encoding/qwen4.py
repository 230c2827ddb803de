"""Qwen4's chat format. It is published as a tokenizer's code, which we neither run nor could get offsets from."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, pre_tokenizers

from mcore_rl.bridges.locate import read_json

TEMPLATE = r"""
{%- set effort = 'off' if enable_thinking is false else reasoning_effort | default('high') %}
{%- if effort not in ('off', 'low', 'high', 'xhigh') %}
    {{- raise_exception('reasoning_effort has to be low, high or xhigh') }}
{%- endif %}
{{- '<|im_start|>system\nReasoning effort is set to ' ~ effort ~ '.' }}
{%- if tools %}
    {{- '\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor %}
    {{- '</tools>\n\nIf you choose to call a function, use exactly this format:\n<tool_call>\n' }}
    {{- '<function={function-name}>\n<parameter={parameter-name}>\n{parameter-value}\n</parameter>\n' }}
    {{- '</function>\n</tool_call>' }}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- set pending = namespace(ids=[], results=[]) %}
{%- for message in messages %}
    {%- set text %}
        {%- if message.content is string %}{{ message.content }}
        {%- elif message.content %}{% for part in message.content %}{{ part.text }}{% endfor %}
        {%- endif %}
    {%- endset %}
    {%- if message.role == 'assistant' %}
        {%- set pending.ids = (message.tool_calls or []) | map(attribute='id') | list %}
        {{- '<|im_start|>assistant\n<think>' ~ (message.reasoning_content or '') | trim ~ '</think>' ~ text | trim }}
        {%- for call in (message.tool_calls or []) | map(attribute='function') %}
            {{- '<tool_call>\n<function=' ~ call.name ~ '>\n' }}
            {%- for name, value in call.arguments | items %}
                {{- '<parameter=' ~ name ~ '>\n' ~ (value if value is string else value | tojson) }}
                {{- '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {#- Results are in the order of their calls, if each names one. #}
        {%- set is_known = message.tool_call_id is defined and message.tool_call_id in pending.ids %}
        {%- set place = pending.ids.index(message.tool_call_id) if is_known else -1 %}
        {%- set pending.results = pending.results + [{'place': place, 'text': text}] %}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {%- set in_order = pending.results | sort(attribute='place') %}
            {%- for result in (pending.results if in_order[0].place < 0 else in_order) %}
                {{- '<|im_start|>tool\n' ~ result.text ~ '\n<|im_end|>\n' }}
            {%- endfor %}
            {%- set pending.results = [] %}
        {%- endif %}
    {%- else %}
        {{- '<|im_start|>' ~ message.role ~ '\n' ~ text ~ '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>' ~ '</think>' * (effort == 'off') }}{% endif %}
""".strip()
SEAMS = r"\Atool\n[\s\S]*\K\n\z", r"\A(?:system|user|tool)\n"
"""Its encoder takes a turn's frame and its text apart, so no token spans both. \\A follows a special token."""


def is_qwen4(folder: Path) -> bool:
    """Qwen3.8-Flash-Next has Qwen4's layers, but Qwen3.8's template."""
    kind = read_json(config).get("model_type") if (config := folder / "config.json").is_file() else None
    return str(kind).removesuffix("_text") in ("qwen4", "qwen4_moe")


def give_format(tokenizer: Any) -> None:
    backend, seams = tokenizer.backend_tokenizer, (pre_tokenizers.Split(Regex(seam), "isolated") for seam in SEAMS)
    tokenizer.chat_template, backend.pre_tokenizer = TEMPLATE, pre_tokenizers.Sequence([*seams, backend.pre_tokenizer])
    backend.normalizer = None  # Qwen3.5's has NFC
