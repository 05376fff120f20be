"""Real architectures with a few thousand random weights, and a byte tokenizer in which `ab` is one token."""

import asyncio
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from marl_llm import load_config
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.runtime import LocalRuntime
from marl_llm.types import Request, SamplingParams

WINDOW = {"sliding_window": 12}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA3 = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12}
QWEN3_5 = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
# By model type, what makes each family differ. Caps are low and windows short, so that they matter.
FAMILIES = {
    "gpt2": {},
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": WINDOW,
    "gemma2": GEMMA3 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "gemma4_text": WINDOW
    | {"head_dim": 8, "global_head_dim": 16, "num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"]}
    | {"num_kv_shared_layers": 2, "final_logit_softcapping": 2.0, "hidden_size_per_layer_input": 8}
    | {"vocab_size_per_layer_input": 260},
    "phi3": WINDOW,
    "olmo2": {},
    "olmo3": MIXED,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 0.7, "attention_multiplier": 0.2, "residual_multiplier": 0.6},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": EXPERTS,
    "gpt_oss": MIXED | EXPERTS | {"head_dim": 16},
    "qwen3_5_text": QWEN3_5,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gemma3": GEMMA3,
    "mistral3": {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
    "qwen3_vl": {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
VISION = {
    "gemma3": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64},
    "mistral3": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "image_size": 16},
    "qwen3_vl": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []},
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
BOS, EOS = 1, 2


def tiny_tokenizer():
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )


def save_tiny_model(folder, family, **changes):
    settings = {
        "vocab_size": 260,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
    }
    if family != "gpt2":  # which has dropout by default
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.1}
    settings |= FAMILIES.get(family, {}) | changes
    torch.manual_seed(0)
    if family in VISION:
        config = AutoConfig.for_model(family, text_config=settings, vision_config=dict(VISION[family]))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start as zeros and ones, which would hide faults
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load_runtime(model, packed=True, roles=("a", "b"), scrambled=True, **overrides):
    """One policy per role, with adapters that are not zero and are the same on every call."""
    source = {"model": {"name": model, "packed": packed, "device": "cpu", "dtype": "float32"}}
    config = load_config(source, {key.replace("__", "."): value for key, value in overrides.items()})
    runtime = LocalRuntime(TeamSpec.load(config, assign_policies(config, list(roles))))
    if scrambled:
        scramble(runtime)
    return runtime


def scramble(runtime, seed=0, version=0):
    scramble_weights(runtime.pool, seed)
    runtime.publish(version)


def scramble_weights(weights, seed):
    generator = torch.Generator().manual_seed(seed)
    for policy, scorer in weights.scorers.items():
        for name, parameter in scorer.backbone.parameters(policy).items():
            if name.endswith("up"):
                parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))


def random_tree(seed, count=12, longest_edge=40):
    """Sequences that branch off each other at random places. Some repeat, some are prefixes of others."""
    rng = random.Random(seed)
    sequences = []
    for _ in range(count):
        stem = rng.choice(sequences).ids if sequences and rng.random() < 0.85 else (rng.randrange(3, 260),)
        stem = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
        ids = stem + tuple(rng.randrange(3, 260) for _ in range(rng.randint(len(stem) < 2, longest_edge)))
        loss_positions = sorted(rng.sample(range(1, len(ids)), rng.randint(1, min(6, len(ids) - 1))))
        sequences.append(ScoredSequence(ids, tuple(loss_positions), rng.choice([0.5, 1.0, 1.7])))
    return [*sequences, sequences[0]]


def sample_all(runtime, requests):
    async def gather():
        return await asyncio.gather(*map(runtime.sampler.sample, requests))

    return asyncio.run(gather())


def mixed_requests(seed=0):
    rng = random.Random(seed)
    return [
        Request(
            rng.choice("ab"),
            sequence.ids,
            tuple(rng.getrandbits(60) for _ in range(rng.choice([1, 4, 11]))),
            rng.choice([1, 4, 9]),
            SamplingParams(rng.choice([0, 0.2, 1.0, 1.6]), stop=("a", "e", "1")),
        )
        for sequence in random_tree(seed, count=10)
    ]


def ids_of(results):
    return [[completion.token_ids for completion in completions] for completions in results]


def largest_gap(runtime, requests, results):
    gaps = []
    for request, completions in zip(requests, results, strict=True):
        for completion in completions:
            ids = request.prompt_ids + completion.token_ids
            sequence = ScoredSequence(
                ids, tuple(range(len(request.prompt_ids), len(ids))), request.params.temperature or 1
            )
            with torch.no_grad():
                scored = runtime.pool.scorers[request.policy].score(request.policy, [sequence]).logprobs
            gaps.append((scored.cpu() - torch.tensor(completion.logprobs)).abs().max())
    return max(gaps)


def flat_gradient(runtime, policy):
    parameters = runtime.pool.scorers[policy].backbone.parameters(policy).values()
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
    for parameter in parameters:
        parameter.grad = None
    return gradient
