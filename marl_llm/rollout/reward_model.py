"""A local reward model: a sequence classifier with one output, which scores a reply to a prompt."""

import functools
import threading
from typing import Any

from marl_llm.config.fields import Count, Section, Text
from marl_llm.errors import InputError, ScoringError
from marl_llm.policies.model_info import cannot_load
from marl_llm.types import Chat, Prompt
from marl_llm.utils.aio import in_thread
from marl_llm.utils.batching import Batcher

_loading = threading.Lock()


class RewardModel(Section):
    """A reward model in the environment's process. It loads once, at its first use.

    Replies that wait for a score at the same time, as those of one step do, share batches.

    Args:
        model: a Hub name or a folder, for `AutoModelForSequenceClassification`, with one label.
        device: by default a GPU if there is one.
        batch_size: the most replies in one pass.
    """

    model: Text
    device: Text = "auto"
    batch_size: Count = 16

    def model_post_init(self, context: object) -> None:
        _tokenizer_and_context(self.model)  # so that a wrong name is refused before any run starts

    async def score(self, prompt: Prompt, reply: str) -> float:
        """Returns the model's output for `reply`, as it is: no sigmoid is applied.

        Args:
            prompt: a text or chat messages. A model without a chat template reads their text and
                the reply as a pair.
            reply: the text to score.

        Raises:
            ScoringError: the two do not fit the model's context. They are never cut to fit.
        """
        inputs = await in_thread(self._encode, Chat.of(prompt), reply)
        with _loading:
            batcher = _batcher(self.model, self.device, self.batch_size)
        return await batcher(inputs)

    def _encode(self, chat: Chat, reply: str) -> dict[str, list[int]]:
        tokenizer, context = _tokenizer_and_context(self.model)
        if tokenizer.chat_template:
            messages = [*chat.as_dicts(), {"role": "assistant", "content": reply}]
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            inputs = tokenizer(text, add_special_tokens=False)
        else:
            inputs = tokenizer("\n\n".join(chat.texts), reply)
        if (length := len(inputs["input_ids"])) > context:
            raise ScoringError(
                f"The reward model takes {context:,} tokens, and a reply came with {length:,}."
            )
        return dict(inputs)


@functools.cache
def _tokenizer_and_context(name: str) -> tuple[Any, int]:
    from transformers import AutoConfig, AutoTokenizer  # slow to import

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, padding_side="right")
    except Exception as error:
        raise cannot_load("RewardModel", name, error) from error
    # Transformers would give any other model a new head, with random weights.
    is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())
    if not is_classifier or config.num_labels != 1:
        advice = "For a language model, use Judge."
        raise InputError(f"RewardModel: '{name}' is no sequence classifier with one label. {advice}")
    positions = getattr(config.get_text_config(), "max_position_embeddings", tokenizer.model_max_length)
    return tokenizer, min(positions, tokenizer.model_max_length)


@functools.cache
def _batcher(name: str, device: str, batch_size: int) -> Batcher[dict[str, list[int]], float]:
    @functools.cache
    def model() -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification.from_pretrained(name, device_map=device, use_kernels=False)

    return Batcher(lambda inputs: _scores(model(), inputs, batch_size))


def _scores(model: Any, inputs: list[dict[str, list[int]]], batch_size: int) -> list[float]:
    import torch

    # A decoder finds its last token by this id, and without one it takes a single sequence.
    padding = model.config.get_text_config().pad_token_id
    size = 1 if padding is None else batch_size
    order = sorted(range(len(inputs)), key=lambda number: len(inputs[number]["input_ids"]))
    scores: dict[int, float] = {}
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        batch = {}
        for key in inputs[0]:
            rows = [torch.tensor(inputs[number][key]) for number in numbers]
            filler = (padding or 0) if key == "input_ids" else 0
            batch[key] = torch.nn.utils.rnn.pad_sequence(rows, True, filler).to(model.device)
        with torch.inference_mode():
            scores.update(zip(numbers, model(**batch).logits[:, 0].tolist(), strict=True))
    return [scores[number] for number in range(len(inputs))]
