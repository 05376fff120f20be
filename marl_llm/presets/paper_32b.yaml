# at_grpo_paper with Qwen3-32B on one node with eight 80 GB GPUs.
# The learner is sharded over four, and vLLM splits the model over the others. It has not been run.
base: paper_2gpus
model: {name: Qwen/Qwen3-32B}
sampling: {devices: [4, 5, 6, 7]}
train: {devices: [0, 1, 2, 3]}
