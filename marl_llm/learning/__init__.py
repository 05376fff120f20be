"""The update: from episodes with advantages to new weights.

- `learner` is what the trainer calls. It runs the epochs and mini-batches.
- `batch` turns episodes into training rows, and cuts them up among learners and micro-batches.
- `gradient` does one forward and backward pass, with a loss from `losses`, and `optimizer` steps.
- `critic` is the value head of the algorithms that have one.
"""
