"""What the benchmarks train on: prompts of an exact shape, environments, and models that need no download."""

import json
import random
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from marl_llm import Split, TextEnv, Transition


@dataclass(frozen=True)
class Shape:
    """The lengths of a prompt and its reply, in tokens."""

    prompt: int  # tokens, with the chat template
    common: int  # of them, the same in all prompts
    reply: int

    def distinct_tokens(self, prompts: int) -> int:
        """Of so many prompts with 4 replies each."""
        return self.common + prompts * (self.prompt - self.common + 4 * self.reply)

    def attended_pairs(self, prompts: int) -> float:
        """How many keys those tokens attend to, in all."""
        own = (self.prompt**2 - self.common**2) / 2 + 4 * self.reply * (self.prompt + self.reply / 2)
        return self.common**2 / 2 + prompts * own


def reward(reply: str) -> float:
    """Differs between replies, so that no group is tied and skipped."""
    return zlib.crc32(reply.encode()) / 2**32


def write_prompts(model: str, shape: Shape, count: int, path: Path) -> None:
    """Chat prompts of random words that are one token each."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    texts = (tokenizer.decode([token]).strip() for token in range(1000, 9000))
    words = sorted({text for text in texts if text.isalnum() and len(tokenizer.tokenize(f" {text}")) == 1})

    def chat(body: list[str]) -> list[dict[str, str]]:
        return [
            {"role": "system", "content": "Reply."},
            {"role": "user", "content": " ".join(["Read", *body])},
        ]

    def ids(body: list[str]) -> list[int]:
        return tokenizer.apply_chat_template(chat(body), add_generation_prompt=True, return_dict=False)

    before = next(
        place for place, (a, b) in enumerate(zip(ids(words[:1]), ids(words[1:2]), strict=True)) if a != b
    )
    common = rng.choices(words, k=shape.common - before)
    own = shape.prompt - len(ids(common))
    bodies = [[*common, first, *rng.choices(words, k=own - 1)] for first in rng.sample(words, count)]
    if {len(ids(body)) for body in bodies} != {shape.prompt}:
        raise SystemExit(f"Cannot build prompts of exactly {shape.prompt} tokens for {model}.")
    path.write_text(json.dumps(list(map(chat, bodies))))


class FixedPrompts(TextEnv[int]):
    """Each role answers the same prompt once."""

    metadata: ClassVar[dict[str, Any]] = {"rewards_each_reply": True}
    max_turns, simultaneous = 1, True

    def __init__(self, prompts: str, roles: int = 1, wait: float = 0.0) -> None:
        self.prompts, self.wait = json.loads(Path(prompts).read_text()), wait
        self.possible_agents = [f"role{number}" for number in range(roles)]

    def start(self, seed: int, split: Split) -> int:
        return seed % len(self.prompts)

    def prompt(self, state: int, agent: str) -> Any:
        return self.prompts[state]

    def advance(self, state: int, agent: str, reply: str) -> Transition[int]:
        time.sleep(self.wait)
        return Transition(state, local=reward(reply))


class Dialogue(TextEnv[tuple[int, tuple[str, ...]]]):
    """Two roles take turns after a prompt, and each reads all that was said."""

    metadata: ClassVar[dict[str, Any]] = {"rewards_each_reply": True}
    possible_agents, max_turns = ("first", "second"), 2

    def __init__(self, prompts: str) -> None:
        self.prompts = json.loads(Path(prompts).read_text())

    def start(self, seed: int, split: Split) -> tuple[int, tuple[str, ...]]:
        return seed % len(self.prompts), ()

    def prompt(self, state: tuple[int, tuple[str, ...]], agent: str) -> Any:
        system, user = self.prompts[state[0]]
        return [system, user | {"content": "\n".join([user["content"], *state[1]])}]

    def advance(self, state: tuple[int, tuple[str, ...]], agent: str, reply: str) -> Transition[Any]:
        return Transition((state[0], (*state[1], reply)), local=reward(reply))


class Delegation(TextEnv[tuple[int, tuple[str, ...]]]):
    """A lead briefs two workers, who each read a text of their own. Then its context is rewritten."""

    metadata: ClassVar[dict[str, Any]] = {"rewards_each_reply": True}
    possible_agents = ("lead", "worker 1", "worker 2")
    ORDER = (*possible_agents, "lead")

    def __init__(self, prompts: str) -> None:
        self.prompts = json.loads(Path(prompts).read_text())

    def role(self, agent: str) -> str:
        return agent.split()[0]

    def start(self, seed: int, split: Split) -> tuple[int, tuple[str, ...]]:
        return 3 * seed, ()

    def due(self, state: tuple[int, tuple[str, ...]]) -> list[str]:
        return [self.ORDER[len(state[1])]]

    def prompt(self, state: tuple[int, tuple[str, ...]], agent: str) -> Any:
        first, said = state
        system, user = self.prompts[(first + self.possible_agents.index(agent)) % len(self.prompts)]
        lines = [user["content"], *said[:1]]
        if agent == "lead" and said:  # the reports take the place of the task's first half
            words = user["content"].split()
            lines = [*said[1:], " ".join(words[len(words) // 2 :])]
        return [system, user | {"content": "\n".join(lines)}]

    def advance(self, state: tuple[int, tuple[str, ...]], agent: str, reply: str) -> Transition[Any]:
        said = (*state[1], reply)
        return Transition((state[0], said), local=reward(reply), done=len(said) == len(self.ORDER))


class Cipher(TextEnv[tuple[int, str]]):
    """For a model of 32 words. A coder turns one of four words into a code, and a decoder turns it back.

    The word comes after filler that differs between splits. Replies that ignore it succeed in a quarter.
    """

    metadata: ClassVar[dict[str, Any]] = {"rewards_each_reply": True}
    possible_agents, max_turns = ("coder", "decoder"), 1

    def start(self, seed: int, split: Split) -> tuple[int, str]:
        rng = random.Random(f"{split}{seed}")
        word = rng.randrange(4, 8)
        filler = [rng.randrange(16, 32) for _ in range(3)]
        filler.append(16 + (("train", "validation", "test").index(split) - sum(filler)) % 16)
        return word, " ".join(f"w{token}" for token in (*filler, word))

    def prompt(self, state: tuple[int, str], agent: str) -> str:
        return state[1]

    def advance(self, state: tuple[int, str], agent: str, reply: str) -> Transition[tuple[int, str]]:
        word, said = state[0], next(iter(reply.split()), "w0")
        if agent == "coder":
            return Transition((word, said), local=float(said == f"w{word + 4}"))
        return Transition(state, local=float(said == f"w{word}"), success=said == f"w{word}")


# Changes to the shape of Qwen3-1.7B. In THIN a token costs little but Python and launches.
SMALL = {"vocab_size": 9000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
THIN = SMALL | {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 28}
THIN |= {"head_dim": 16}
# About 100M weights each. The window is half of a `short` prompt.
MEDIUM = {"vocab_size": 32_000, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
MEDIUM |= {"head_dim": 64}
WINDOWED = MEDIUM | {"intermediate_size": 2048, "num_hidden_layers": 22, "sliding_window": 128}
EXPERTS = MEDIUM | {"num_hidden_layers": 12, "num_experts": 16, "num_experts_per_tok": 4}
EXPERTS |= {"moe_intermediate_size": 256}
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "random-qwen3": {},
    "random-small": SMALL | {"mean_reply": 8},
    "random-gemma3": WINDOWED | {"family": "gemma3_text"},
    "random-moe": EXPERTS | {"family": "qwen3_moe"},
}


def write_random_model(folder: Path, mean_reply: int = 128, family: str = "qwen3", **changes: float) -> str:
    """Random weights in the shape of Qwen3-1.7B unless it is changed, with a tokenizer of numbered words.

    One word in `mean_reply` ends a reply, so that replies are uneven.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    shape: dict[str, Any] = {
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    } | changes
    config = AutoConfig.for_model(family, **shape, tie_word_embeddings=True, eos_token_id=1, pad_token_id=1)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = list(range(1, shape["vocab_size"], mean_reply))
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    vocabulary = {"<unk>": 0, "<end>": 1} | {f"w{token}": token for token in range(2, shape["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w2 {{ m.content }} <end> {% endfor %}"
    template += "{% if add_generation_prompt %}w3 {% endif %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)
