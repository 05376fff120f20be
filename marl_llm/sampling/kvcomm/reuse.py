"""The count of what KVCOMM reused."""

from dataclasses import astuple, dataclass


@dataclass
class Reuse:
    """How many calls and prompt tokens the sampler got, and how many were served from the pool of texts."""

    calls: int = 0
    reused_calls: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0

    def __add__(self, other: "Reuse") -> "Reuse":
        return Reuse(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def summary(self) -> dict[str, float]:
        """Returns the counts, and the shares that were reused."""
        return vars(self) | {
            "share_of_calls": self.reused_calls / max(self.calls, 1),
            "share_of_tokens": self.reused_tokens / max(self.prompt_tokens, 1),
        }
