# at_grpo_paper on two GPUs: one samples while the other learns.
# It has not been run.
base: at_grpo_paper
sampling: {backend: vllm, devices: [1]}
train: {devices: [0], max_staleness: 1}
