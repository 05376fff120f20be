"""A base model's configuration and tokenizer, which load without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from marl_llm.errors import InputError
from marl_llm.policies.chat_template import ChatTemplate
from marl_llm.policies.picture_processor import FAMILIES, PictureProcessor

_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
_RECURRENT_LAYERS = ("linear_attention", "conv")
_UNLIMITED = 1_000_000


@dataclass(frozen=True)
class ModelInfo:
    """A base model's name or folder, with its Transformers configuration and tokenizer."""

    name: str
    config: Any
    tokenizer: Any
    quantize: str | None = None  # the format that its weights are brought to when they load
    image_args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, name: str, key: str = "model.name", quantize: str | None = None) -> "ModelInfo":
        """Loads the model `name`, from the Hub or a folder. Errors name the configuration `key`."""
        from transformers import AutoConfig, AutoTokenizer  # slow to import

        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise cannot_load(key, name, error) from error
        info = cls(name, config, tokenizer, quantize)
        if info.auto_class is None:
            raise InputError(
                f"{key}: '{name}' is a {config.model_type} model. Choose a causal language model."
            )
        stored = info.stored_quantization
        if quantize and stored == quantize:
            return cls(name, config, tokenizer)
        if quantize and stored:
            raise InputError(
                f"model.quantize: '{name}' is quantised already, to {stored}. Leave the key out."
            )
        return info

    @property
    def auto_class(self) -> Any:
        """The class of Transformers that loads it; None if it is no decoder of text."""
        import transformers

        if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        reads_images = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if reads_images and not self.config.is_encoder_decoder:
            return transformers.AutoModelForImageTextToText
        return None

    @cached_property
    def pictures(self) -> PictureProcessor | None:
        """How it takes pictures; None if it takes none."""
        if self.config.model_type not in FAMILIES:
            return None
        return PictureProcessor(self.name, self.config, self.tokenizer, self.image_args)

    @cached_property
    def text_config(self) -> Any:
        """The configuration of the text decoder, which a multimodal model has inside its own."""
        return self.config.get_text_config()

    @cached_property
    def layer_configs(self) -> list[Any]:
        """The configuration of each layer. In Gemma 4, for one, they differ."""
        config = self.text_config
        differ = getattr(config, "is_heterogeneous", False)
        return list(config.per_layer_config) if differ else [config] * config.num_hidden_layers

    @cached_property
    def stored_quantization(self) -> str | None:
        """The format of a checkpoint that is quantised already, such as `nf4`, `int8` or `gptq`."""
        stored = getattr(self.config, "quantization_config", None)
        if not stored:
            return None
        if stored.get("load_in_4bit"):
            return stored.get("bnb_4bit_quant_type", "fp4")
        return "int8" if stored.get("load_in_8bit") else stored.get("quant_method", "an unknown format")

    @cached_property
    def quantized(self) -> str | None:
        """The format of its linear layers once they are loaded; None for plain numbers."""
        return self.quantize or self.stored_quantization

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The tokens that end a reply, by the tokenizer, the template and the configuration."""
        ends = self.tokenizer.convert_tokens_to_ids([self.chat.end_of_turn] if self.chat.end_of_turn else [])
        return frozenset({*self._declared_eos_ids, self.tokenizer.eos_token_id, *ends} - {None})

    @cached_property
    def chat(self) -> ChatTemplate:
        """Its chat template, with no arguments."""
        return ChatTemplate(self.tokenizer, self._declared_eos_ids)

    @cached_property
    def _declared_eos_ids(self) -> list[int]:
        from transformers import GenerationConfig

        try:
            declared = GenerationConfig.from_pretrained(self.name).eos_token_id
        except OSError:
            declared = GenerationConfig.from_model_config(self.config).eos_token_id
        return declared if isinstance(declared, list) else [declared]

    def token_text(self, token: int) -> str:
        """Decodes `token` alone, so the text may lack a leading space or part of a character."""
        if token not in self._token_texts:
            self._token_texts[token] = self.tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return self._token_texts[token]

    @cached_property
    def _token_texts(self) -> dict[int, str]:
        return {}

    @cached_property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return getattr(self.text_config, "max_position_embeddings", None) or _UNLIMITED

    @cached_property
    def recurrent_layers(self) -> frozenset[int]:
        """The layers that have a recurrence or a convolution in place of attention."""
        return frozenset(number for number, kind in enumerate(self._layer_types) if kind in _RECURRENT_LAYERS)

    def window(self, layer: int) -> int | None:
        """Returns how many tokens a token sees in `layer`, itself included; None for all."""
        slides = not self._layer_types or self._layer_types[layer] == "sliding_attention"
        return getattr(self.layer_configs[layer], "sliding_window", None) if slides else None

    @property
    def why_not_packed(self) -> str | None:
        """A reason against the packed path that a short trial would not show."""
        if unknown := set(self._layer_types) - {*_ATTENTION_LAYERS, *_RECURRENT_LAYERS}:
            return f"it has layers of the kind '{min(unknown)}'"
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        by_layer_kind = [value for value in rope.values() if isinstance(value, dict)]
        for parameters in (rope, *by_layer_kind):
            if parameters.get("rope_type") in ("dynamic", "longrope"):
                return "its position encoding depends on the length of the batch"
        return None

    @cached_property
    def _layer_types(self) -> Sequence[str]:
        return getattr(self.text_config, "layer_types", None) or ()


def cannot_load(key: str, name: str, error: Exception) -> InputError:
    """Returns the message for an `error` in loading the model `name`, which `key` gave."""
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return InputError(
        f"{key}: cannot load '{name}'. Give the name of a model on the Hugging Face Hub, or a folder with "
        f"its config.json, weights and tokenizer. ({reason})"
    )
