"""Tiny random models that take pictures, with their real processors."""

import json
from pathlib import Path

import torch
import transformers
from tiny_models import BOS, EOS, GEMMA3, TOWER, tiny_tokenizer

BLOCKS = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
ROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN = {
    "tokens": QWEN_TOKENS,
    "ids": {f"{name}_id": text for name, text in QWEN_TOKENS.items()},
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "text": ROPE | {"hidden_size": 64},
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    | {"size": {"shortest_edge": 64, "longest_edge": 1024}},
}
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
IDEFICS = {
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    | {f"tile_{number}_token": text for number, text in enumerate(TILES)},
    "ids": {"image_token_id": "<image>"},
    "marker": "<image>",
    "text": {"model_type": "llama"},
    "vision": BLOCKS,
    "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    | {"max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1]}
SEEING = {
    "idefics3": IDEFICS,
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "ids": {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>"}
        | {"eoi_token_index": "<end_of_image>"},
        "marker": "<start_of_image>",
        "text": GEMMA3,
        "vision": BLOCKS,
        "model": {"mm_tokens_per_image": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 4},
    },
    "qwen2_vl": QWEN | {"vision": QWEN_TOWER | {"embed_dim": 16, "hidden_size": 64}},
    "qwen2_5_vl": QWEN | {"vision": QWEN_TOWER | TOWER | WINDOWS | {"out_hidden_size": 64}},
    "qwen3_vl": QWEN
    | {"vision": QWEN_TOWER | TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}},
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save_seeing_model(folder, family, text=(), vision=()):
    own, tokenizer = SEEING[family], tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(own["tokens"].values())})
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=own["tokens"])
    tokenizer.chat_template = TEMPLATE.replace("MARKER", own["marker"])
    tokenizer.save_pretrained(folder)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
    }
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    settings |= {"initializer_range": 0.15, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=json.loads(json.dumps(settings | own["text"] | dict(text))),
        vision_config=own["vision"] | {"initializer_range": 0.15} | dict(vision),
        pad_token_id=EOS,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in own["ids"].items()},
        **own.get("model", {}),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "projection" in name or "connector" in name:  # these start too small
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    kind = {"processor_class": transformers.PROCESSOR_MAPPING[type(config)].__name__}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(own["images"] | kind))
    Path(folder, "processor_config.json").write_text(json.dumps(own.get("processor", {}) | kind))
    return str(folder)
