"""Makes the real torch sampler write given texts, so that its log-probs of them can be checked."""

import torch

from marl_llm.sampling.native.draw import TokenDraw


def force(monkeypatch, script):
    """`script(text read so far, seed)` gives the piece to write; the end token follows it."""

    def draw(self, logits, *_):
        drawn = []
        for row, own in zip(self._rows, logits, strict=True):
            for reply in row:
                tokenizer, request = reply.model.tokenizer, reply.request
                text = script(tokenizer.decode(request.prompt_ids), reply.seed)
                ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
                token = ids[len(reply.token_ids)]
                drawn.append((token, (own / (request.params.temperature or 1)).log_softmax(-1)[token].item()))
        return torch.tensor(drawn).T

    monkeypatch.setattr(TokenDraw, "__call__", draw)
