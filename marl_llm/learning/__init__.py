"""The update: from episodes with advantages to new weights.

`learner` is what the trainer calls, and runs the epochs and mini-batches. `batch` turns episodes into
training rows, `gradient` does one forward and backward pass with a loss from `losses`, and
`optimizer` steps. `passes` shares a pass among micro-batches and learners, and `critic` is the value
head of the algorithms that have one.
"""
