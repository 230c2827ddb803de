"""A tiny tokenizer and chat template that behave like Qwen3.5's, made with no download."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
PLAIN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# Whole words keep prompts short. BPE builds each from its prefixes; Ċ is how it spells a newline.
_WORDS = ("user", "assistant", "system", "ĊĊ")
_MERGES = [(word[:end], word[end]) for word in _WORDS for end in range(1, len(word))]
_PIECES = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in _MERGES]

# The rule of Qwen2Tokenizer, the class that the settings name.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

TOKEN_IDS: dict[str, int] = {token: len(_PIECES) + i for i, token in enumerate(SPECIAL_TOKENS + PLAIN_TOKENS)}
VOCAB_SIZE = len(_PIECES) + len(TOKEN_IDS)

CHAT_TEMPLATE = r"""
{%- set chat = namespace(last_user=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set chat.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if chat.last_user < 0 %}{{ raise_exception('The chat has no user turn.') }}{% endif %}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else none %}
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>' }}
    {{- ('\n\n' + system if system else '') + '<|im_end|>\n' }}
{%- elif system is not none %}
    {{- '<|im_start|>system\n' + system + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- set text %}
        {%- for part in ([{'text': message.content}] if message.content is string else message.content or []) %}
            {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endset %}
    {%- set text = text | trim %}
    {%- if message.role == 'user' %}
        {{- '<|im_start|>user\n' + text + '<|im_end|>\n' }}
    {%- elif message.role == 'assistant' %}
        {%- set thought = message.reasoning_content or '' %}
        {%- if not thought and '</think>' in text %}
            {%- set thought = text.partition('</think>')[0].replace('<think>', '') %}
            {%- set text = text.partition('</think>')[2] | trim %}
        {%- endif %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > chat.last_user %}{{ '<think>\n' + thought | trim + '\n</think>\n\n' }}{% endif %}
        {{- text }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n' if not loop.first else '\n\n' if text else '' }}
            {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
            {%- for name, value in call.function.arguments | items %}
                {{- '<parameter=' + name + '>\n' }}
                {{- (value if value is string else value | tojson) + '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' + text + '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
    {%- elif message.role != 'system' or not loop.first %}
        {{- raise_exception('A ' + message.role + ' message is not allowed here.') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' + ('' if enable_thinking else '\n</think>\n\n') }}
{%- endif %}
""".strip()


def write_tokenizer(folder: Path) -> None:
    """Every byte has a token, so any text can be encoded, and each digit is one token."""
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(_PIECES)}, _MERGES))
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in PLAIN_TOKENS])
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "clean_up_tokenization_spaces": False,
        "model_max_length": 262144,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
