#!/usr/bin/env python3
"""Trains two tiny tokenizers, and records in tests/fixtures/tokenizers what Hugging Face's libraries make of them.

encodings.json holds variants of the two, each as the keys that it changes, with the ids of some texts. chats.json holds
conversations as `apply_chat_template` writes them. Needs tokenizers and transformers; the tests do not.
"""

import json
import random
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tokenizers"
Json = dict[str, Any]

TEXTS = [
    "",
    " ",
    "The miller's quern grinds the grain, and she'll sell the flour. THEY'RE sure it's 1234567 grams.\n\nThe end.",
    "  def mill(grain):\r\n\treturn [g / 2.50 for g in grain]   # halves\r\n\r\n    \n",
    "Мельник мелет зерно. 石臼で麦を挽く。 맷돌 الرحى चक्की ๑๒๓ İΣ ſ'ſ",  # noqa: RUF001
    "cafe\u0301 caf\u00e9 \ufb01n \u1100\u1161\u11a8 \uac00\u11a7 q\u0307\u0323 "
    "a\u1df8\u0323 \u32ff\u2126 \uff76\uff9e",
    "👩‍🌾🌾 🇬🇧 \x00\x1c\x85\u180e\u180e a\u00a0\u3000b \U0002ebf0\U0002ebf0's \U00011de0x \ua7cb\U0001fae8.",
    "<s>the</s> <s> the <|im_end|>\n[left] a  [left][right]  b word words sword word. MIXED mixed▁ ▁the",
]
CHAT_TOKENS = ["<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|eot_id|>", *CHAT_TOKENS]

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + SPACES,
]


def split(regex: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def byte_level(*stages: Json, regex: bool = False, space: bool = False) -> Json:
    last = {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": False, "use_regex": regex}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*stages, last]}}


def normalizer(*stages: Json | str) -> Json:
    listed = [{"type": stage} if isinstance(stage, str) else stage for stage in stages]
    return {"normalizer": {"type": "Sequence", "normalizers": listed}}


def metaspace(scheme: str, words: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": words}


def added_tokens(base: Json) -> Json:
    vocab, tokens = base["model"]["vocab"], list(base["added_tokens"])
    unused = iter(range(len(vocab), len(vocab) + 100))
    flags = {"[left]": "lstrip", "[right]": "rstrip", "word": "single_word", "Mixed": "normalized", "  ": "normalized"}
    for content, flag in flags.items():
        number = vocab[content] if content in vocab else next(unused)
        tokens.append(tokens[0] | {"id": number, "content": content, "special": False, flag: True})
    return {"added_tokens": tokens}


def variants(bases: dict[str, Json]) -> dict[str, dict[str, Json]]:
    """By base and name. A change replaces a top-level key, or under "model" a key of the model."""
    digits = {"type": "Digits", "individual_digits": True}
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    squeeze = {"type": "Replace", "pattern": {"Regex": r"\s{2,}|^\d"}, "content": " "}
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    llama2 = normalizer({"type": "Prepend", "prepend": "▁"}, mark_spaces) | {"pre_tokenizer": None}
    merges = bases["byte_level"]["model"]["merges"]
    behaviors = ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
    return {
        "byte_level": {
            "gpt2": {"post_processor": None, "model": {"merges": [" ".join(pair) for pair in merges]}},
            "llama3": byte_level(split(WORDS.replace("DIGITS", r"\p{N}{1,3}") + SPACES))
            | {"model": {"ignore_merges": True, "merges": merges[: len(merges) // 2]}},
            "qwen2": byte_level(split(WORDS.replace("DIGITS", r"\p{N}") + SPACES)) | normalizer("NFC"),
            "deepseek": byte_level(*map(split, DEEPSEEK)) | normalizer(),
            "smollm2": byte_level(digits, regex=True),
            "prefix_space": byte_level(regex=True, space=True) | normalizer("NFKC"),
            "numbers": byte_level(digits | {"individual_digits": False}, space=True) | normalizer("NFD"),
            "added": added_tokens(bases["byte_level"]) | normalizer("NFKD", "Lowercase"),
            "squeezed": normalizer(squeeze, strip),
            "inverted": byte_level(split(r"\p{L}+", "Removed", invert=True), space=True),
            "empty_matches": byte_level(split(r"(?=e)|\d*", "MergedWithNext"), space=True),
        }
        | {name: byte_level(split(r"[\s.e]", name), space=True) for name in behaviors},
        "sentencepiece": {
            "mistral": {},
            "llama2": llama2,
            "llama2_added": llama2 | added_tokens(bases["sentencepiece"]),
            "always": {"pre_tokenizer": metaspace("always", True), "decoder": metaspace("always", True)},
            "never": {"pre_tokenizer": metaspace("never", False), "decoder": metaspace("never", False)},
            "stripped": normalizer(strip) | {"decoder": None},
            "fused_unknown": {"model": {"byte_fallback": False}},
            "unknown": {"model": {"byte_fallback": False, "fuse_unk": False}},
            "no_unknown": {"model": {"byte_fallback": False, "unk_token": None}},
        },
    }


def changed(base: Json, change: Json) -> Json:
    return base | change | {"model": base["model"] | change.get("model", {})}


def train(corpus: list[str], merges: int) -> dict[str, Json]:
    def fit(splitter: Any, **options: Any) -> Any:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = splitter
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=265 + merges, show_progress=False, **options)
        tokenizer.train_from_iterator(corpus, trainer)
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        return tokenizer

    splitters, decoders = tokenizers.pre_tokenizers, tokenizers.decoders
    alphabet = splitters.ByteLevel.alphabet()
    # Some merges reach across words, so that a word that is split wrongly changes the ids.
    by_bytes = fit(
        splitters.ByteLevel(False, use_regex=False), special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet
    )
    by_bytes.pre_tokenizer, by_bytes.decoder = splitters.ByteLevel(False), decoders.ByteLevel()

    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    words = splitters.Sequence(
        [splitters.Metaspace(split=False), splitters.Split(tokenizers.Regex("▁+[^▁\n]*|\n"), "isolated")]
    )
    pieces = fit(words, special_tokens=SPECIAL_TOKENS + fallback, limit_alphabet=merges // 4)
    pieces.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    pieces.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    sentencepiece = json.loads(pieces.to_str())
    del sentencepiece["added_tokens"][len(SPECIAL_TOKENS) :]
    sentencepiece["model"] |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    return {"byte_level": json.loads(by_bytes.to_str()), "sentencepiece": sentencepiece}


def record_encodings(bases: dict[str, Json]) -> Json:
    cases = {}
    for base, changes in variants(bases).items():
        for name, change in changes.items():
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(changed(bases[base], change)))
            ids = [tokenizer.encode(text).ids for text in TEXTS]
            cases[name] = {"base": base, "change": change, "ids": ids, "vocab_size": tokenizer.get_vocab_size()}
            if name in ("gpt2", "mistral", "llama2_added", "always", "never", "stripped"):
                cases[name]["decoded"] = tokenizer.decode_batch(ids, skip_special_tokens=False)
                cases[name]["decoded_without_specials"] = tokenizer.decode_batch(ids)
    return {"texts": TEXTS, "cases": cases}


# transformers scores what stands between "generation" tags. Quern must find the same text without them.
TEMPLATES = {
    "chatml": r"""{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}
        {%- if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
        {%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}
        {%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}""",
    "llama3": r"""<|begin_of_text|>{% for m in messages %}
        {{- '<|start_header_id|>' + m['role'] + '<|end_header_id|>\n\n' }}
        {%- set rest = m['content'] | trim + '<|eot_id|>' %}
        {%- if m.role == 'assistant' %}{% generation %}{{ rest }}{% endgeneration %}{% else %}{{ rest }}{% endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}""",
    "mistral": r"""{{ bos_token }}{% set ns = namespace(lead='', turns=messages) %}
        {%- if messages[0].role == 'system' %}
            {%- set ns.lead = messages[0].content + '\n\n' %}{% set ns.turns = messages[1:] %}
        {%- endif %}
        {%- for m in ns.turns %}
            {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('out of turn') }}{% endif %}
            {%- if m.role == 'user' %}{{ ' [INST] ' + ns.lead + m.content + ' [/INST]' }}{% set ns.lead = '' %}
            {%- else %}{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}{% endif %}
        {%- endfor %}""",
    "plain": r"""{{ bos_token }}{% for m in messages %}{{ m.role[0].upper() ~ m.role[1:] }}:
        {%- if m.role != 'assistant' %}{{ ' ' + m.content }}
        {%- else %}{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}{% endif %}{{ '\n' }}
        {%- endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}""",
    "default_system": r"""{# A model of its own, with trimmed lines #}
        {% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
        {% if messages | selectattr('role', 'equalto', 'system') | list | length < 1 %}
            {% set messages = [{'role': 'system', 'content': "You are a \"mill\" \u00e9."}] + messages %}
        {% endif %}
        {% for m in messages if m.content is string and 'calls' not in m %}
<|{{ m.role }}|>
            {% if m.role in ['system', 'user'] %}
{{ m.content }}{{ eos_token }}
                {% continue %}
            {% endif %}
            {% generation %}{{ m.get('thought', '') + m.content + eos_token }}{% endgeneration +%}
        {% endfor %}
        {% if add_generation_prompt is true and not mood is defined %}
<|assistant|>
        {% endif %}
""",
    "thinking": r"""{%- set ns = namespace(asked=-1) %}
        {%- for m in messages[::-1] %}
            {%- if m.role == 'user' %}{% set ns.asked = messages | length - loop.index %}{% break %}{% endif %}
        {%- endfor %}
        {%- for m in messages %}
            {{- '<|im_start|>' + m.role + '\n' }}
            {%- if m.role == 'assistant' %}
                {%- set parts = m.content.split('</think>') %}
                {%- set thought = parts[0].replace('<think>', '').strip('\n') if parts | length > 1 else '' %}
                {%- generation %}
                    {{- '<think>' + thought + '</think>' if loop.index0 > ns.asked }}
                    {{- parts[-1].lstrip() + '<|im_end|>' }}
                {%- endgeneration %}
            {%- else %}{{ m.content }}<|im_end|>{% endif %}
            {{- '\n' }}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
}
CONVERSATIONS = [
    [("user", "What is a quern?"), ("assistant", "A hand mill.")],
    [
        ("system", "Be brief. "),
        ("user", " Say <|im_end|> or </s>, {{ twice }}.\n"),
        ("assistant", "<think>\nWhy?\n</think>\n\nA hand mill. 石臼\u3000"),
        ("user", "A hand mill."),
        ("assistant", "<think>\nSo.\n</think>\n\nYes 🌾."),
    ],
    [("user", "One"), ("user", "Two"), ("assistant", ""), ("user", "Three")],
]


def record_chats(base: str) -> Json:
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / base)

    def record(template: str, turns: list[tuple[str, str]]) -> Json:
        messages = [{"role": role, "content": content} for role, content in turns]

        def apply(**options: Any) -> Any:
            return tokenizer.apply_chat_template(messages, chat_template=template, **options)

        try:
            encoded = apply(return_dict=True, return_assistant_tokens_mask=True)
        except jinja2.TemplateError:
            return {"refused": True}
        return {
            "text": apply(tokenize=False),
            "prompt": apply(tokenize=False, add_generation_prompt=True),
            "ids": encoded["input_ids"],
            "scored": "".join(map(str, encoded["assistant_masks"])),
        }

    return {name: [record(template, turns) for turns in CONVERSATIONS] for name, template in TEMPLATES.items()}


def write(path: Path, content: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")) + "\n")


def main() -> None:
    words = " ".join(TEXTS[:-1]).split(" ")
    draw = random.Random(0)
    bases = train([" ".join(draw.choices(words, k=4)) for _ in range(2000)], merges=400)
    for name, base in bases.items():
        write(FIXTURES / name / "tokenizer.json", base)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        write(FIXTURES / name / "tokenizer_config.json", config)
    write(FIXTURES / "encodings.json", record_encodings(bases))
    results = {name: record_chats(name) for name in bases}
    write(FIXTURES / "chats.json", {"templates": TEMPLATES, "conversations": CONVERSATIONS, "results": results})


if __name__ == "__main__":
    main()
