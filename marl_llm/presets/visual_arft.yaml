# An agent names the damage in a picture of a word, repairs it with code, and reads it.
# A warm start shows the form, and begins to tell the kinds of damage apart.
# Each picture is one tile of 384 pixels, which is 36 tokens.
# measured: results.md#pictures
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_args: {do_image_splitting: false, size: {longest_edge: 384}, max_image_size: {longest_edge: 384}}
env: {id: visual_arft}
algorithm: {name: at_grpo, group_size: 12, entropy_bonus: 0.02}
sampling: {max_new_tokens: 72}
supervised: {steps: 26, batch: 5, lr: 1.0e-3}
train:
  steps: 66
  episodes_per_step: 5    # one of each kind of damage
  lr: 1.0e-4
  max_grad_norm: 0.05     # or the first, large gradients would shrink Adam's later steps
  checkpoint_every: 26
  keep_checkpoints: 3     # for `eval --step 26`, the end of the warm start
eval: {every: 26, episodes: 20}
