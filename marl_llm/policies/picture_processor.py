"""How a model takes pictures: the text and tokens that stand for each, and its tensors."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from marl_llm.env.pictures import BadPicture
from marl_llm.errors import InputError, suggest
from marl_llm.policies.chat_template import ENCODING, encode
from marl_llm.types import Picture, PictureToken

# By model type, what keeps its pictures off the packed path, if anything.
FAMILIES = {
    "idefics3": None,
    "smolvlm": None,
    "gemma3": "the tokens of a picture attend to each other in both directions",
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), "the tokens of a picture have positions on three axes"
    ),
}
_REMEMBERED = 100_000


class PictureProcessor:
    """Transformers' processor of a model in `FAMILIES`. It loads at the first picture.

    `arguments` are those of `model.image_args`.
    """

    def __init__(self, name: str, config: Any, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self.placeholder: int = config.image_token_id
        self.why_not_packed = FAMILIES[config.model_type]
        self.arguments = dict(arguments)
        self._name = name
        self._config = config
        self._text_tokenizer = tokenizer
        self._expansions: dict[str, str] = {}  # by digest, so that no picture is kept

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer with the processor's chat template. Its own may take no pictures."""
        processor = self._processor
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        return processor.tokenizer

    @cached_property
    def marker(self) -> str:
        """What the chat template writes for a picture."""
        return str(getattr(self._processor, "boi_token", None) or self._processor.image_token)

    def check_arguments(self) -> None:
        """Raises InputError for a key of `model.image_args` that the image processor does not know."""
        known = self._processor.image_processor.valid_kwargs.__annotations__
        if unknown := self.arguments.keys() - known.keys():
            key = min(unknown)
            raise InputError(
                f"model.image_args.{key}: '{self._name}' has no such setting. {suggest(key, known)}"
            )

    def escaped(self, value: Any) -> Any:
        """Puts a space into any text in `value` that the model would take for a picture."""
        if isinstance(value, str):
            return self._reserved.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def filled(self, text: str, fillings: Sequence[str]) -> str:
        """Returns `text` with these `fillings` in the places of its markers."""
        first, *rest = text.split(self.marker)
        if len(rest) != len(fillings):
            raise InputError(
                f"The chat template of '{self._name}' leaves a picture out. Put it in a user's message."
            )
        return first + "".join(filling + after for filling, after in zip(fillings, rest, strict=True))

    def expansion(self, picture: Picture) -> str:
        """Returns the text with which the processor replaces the marker of `picture`."""
        text = self._expansions.get(picture.digest)
        if text is None:
            if len(self._expansions) >= _REMEMBERED:
                self._expansions.clear()
            ids = self.inputs(picture)["input_ids"][0]
            text = self._expansions[picture.digest] = sys.intern(self.tokenizer.decode(ids))
        return text

    def keyed(self, ids: Sequence[int], pictures: Sequence[Picture]) -> list[int]:
        """Returns `ids` with `PictureToken`s in place of the placeholders of these `pictures`."""
        text = self.tokenizer.convert_ids_to_tokens(self.placeholder)
        tokens = (
            PictureToken(picture, index, self.placeholder)
            for picture in pictures
            for index in range(self.expansion(picture).count(text))
        )
        return [next(tokens) if token == self.placeholder else token for token in ids]

    def unexpanded(self, ids: Sequence[int]) -> list[int]:
        """Returns keyed `ids` with a marker for each picture, for a sampler that expands it."""
        plain, pictures = PictureToken.plain(ids), PictureToken.pictures(ids)
        last = max(place for place, token in enumerate(ids) if token < 0)
        ending = self.expansion(pictures[-1]).rpartition(self.tokenizer.decode(self.placeholder))[2]
        # What follows may be a reply, which must keep the ids that were sampled.
        cuts = range(last + 1, len(ids) + 1)
        cut = next(end for end in cuts if self.tokenizer.decode(plain[last + 1 : end]).startswith(ending))
        rest, text = self.tokenizer.decode(plain[:cut]), ""
        for picture in pictures:
            before, _, rest = rest.partition(self.expansion(picture))
            text += before + self.marker
        return encode(self.tokenizer, text + rest, add_special_tokens=False) + plain[cut:]

    def inputs(self, picture: Picture) -> dict[str, Any]:
        """Returns the processor's tensors for `picture` alone."""
        image = picture.open()
        try:
            with ENCODING:
                options = {"add_special_tokens": False, "return_tensors": "pt"}
                return dict(self._processor(text=self.marker, images=[image], **options, **self.arguments))
        except (ValueError, TypeError) as error:
            raise BadPicture(
                f"'{self._name}' cannot take a picture of {image.width} x {image.height} pixels: {error}"
            ) from error

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        ids = (getattr(self._config, f"{kind}_token_id", None) for kind in ("image", "video", "boi"))
        texts = self._text_tokenizer.convert_ids_to_tokens([token for token in ids if token is not None])
        return re.compile("|".join(map(re.escape, filter(None, texts))) or "(?!)")

    @cached_property
    def _processor(self) -> Any:
        from transformers import PROCESSOR_MAPPING

        try:
            stock: Any = PROCESSOR_MAPPING[type(self._config)]
            # Its processor of videos would need torchvision.
            parts = [name for name in stock.get_attributes() if name != "video_processor"]
            kind: Any = type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: parts)})
            processor = kind.from_pretrained(self._name, trust_remote_code=False)
            if tile := self.arguments.get("max_image_size"):  # SmolVLM's would keep its number of tokens
                patch = self._config.vision_config.patch_size * self._config.scale_factor
                processor.image_seq_len = (tile["longest_edge"] // patch) ** 2
            return processor
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InputError(
                f"model.name: cannot load the image processor of '{self._name}': {reason}"
            ) from error
