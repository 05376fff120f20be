"""The update: from episodes with advantages to new weights.

- `learner` is what the trainer calls. It runs the epochs and mini-batches.
- `batch` turns episodes into training rows.
- `gradient` does one forward and backward pass, with a loss from `losses`, and `optimizer` steps.
- `passes` cuts a pass up among learners and micro-batches.
- `critic` is the value head of the algorithms that have one.
"""
