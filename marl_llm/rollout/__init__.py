"""Rollouts: plays problems with a sampler, and returns episodes. None of this needs torch.

`runner` plays a batch of problems concurrently. For each, a rollout strategy grows a `tree`.
`expansion` makes the moves at a node, with replies that a `role_client` gets from the sampler.
"""
