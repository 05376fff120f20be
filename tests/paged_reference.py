"""What the paged attention kernel must compute, a row at a time and in float64."""

import torch


def attend_densely(cache, size, table, positions, query, key, value, options):
    scale, window, softcap, sinks = options
    outputs = []
    for row, position in enumerate(positions.tolist()):
        places = torch.arange(
            max(0, position + 1 - window) if window else 0, position + 1, device=cache.device
        )
        slots = table[row, places // size].long() * size + places % size
        cache[slots[-1]] = torch.stack([key[0, :, row], value[0, :, row]])
        keys, values = cache[slots].double().repeat_interleave(query.shape[1] // key.shape[1], 2).unbind(1)
        scores = torch.einsum("hd,thd->ht", query[0, :, row].double(), keys) * (scale or key.shape[3] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        outputs.append(torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(slots)], values))
    return torch.stack(outputs)[None].to(key.dtype)
