# An agent names what is wrong with the picture of a made-up word, repairs it with code, and reads the word.
# A short warm start shows the form. Each picture is one tile of 384 pixels, which is 36 tokens.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_args: {do_image_splitting: false, size: {longest_edge: 384}, max_image_size: {longest_edge: 384}}
env: {id: visual_arft}
algorithm: {name: at_grpo, group_size: 8, entropy_bonus: 0.02, minibatches: 2}
sampling: {max_new_tokens: 72}
supervised: {steps: 20, batch: 5, lr: 1.5e-3}
train: {steps: 40, episodes_per_step: 10, lr: 2.0e-4, checkpoint_every: 20}
eval: {every: 20, episodes: 40}
