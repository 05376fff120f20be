"""Random pictures, and an environment that shows them. It imports no torch."""

import numpy as np
from PIL import Image
from toy_envs import Relay


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def asking(*parts):
    content = [
        {"type": "text", "text": own} if isinstance(own, str) else {"type": "image", "image": own}
        for own in parts
    ]
    return [{"role": "user", "content": content}]


class Looking(Relay):
    """Both roles see the problem's picture. The text is the same in every problem."""

    def start(self, seed, split):
        return seed % 1000 + 1000 * len(split), ""

    def prompt(self, state, agent):
        return asking(f"{agent} sees ", noise(state[0]), f" and hears {state[1]}")

    def advance(self, state, agent, reply):
        result = super().advance(state[1], agent, reply)
        return type(result)(**vars(result) | {"state": (state[0], result.state)})
