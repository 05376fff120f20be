# The quickstart with all weights trained, and a report of which changed.
# It needs about 6 GB, and 2 GB a checkpoint. To train only those weights again, add recipes.sparse.mask=RUN.
base: quickstart
policies: shared
train: {steps: 20, lr: 1.0e-5, full: true, keep_checkpoints: 1}
eval: {every: 10, episodes: 50}
recipes:
  sparse: true
