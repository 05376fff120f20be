# at_grpo_paper with Qwen3-8B on a running Ray cluster with sixteen 80 GB GPUs.
# Eight sample, and four learn for each role. It has not been run.
base: paper_node
ray: {address: auto, rollout_workers: 16, samplers: 8, data_parallel: 4}
