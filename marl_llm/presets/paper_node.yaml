# at_grpo_paper with Qwen3-8B on one node with eight 80 GB GPUs.
# Four sample, and two learn for each role. It has not been run.
base: at_grpo_paper
model: {name: Qwen/Qwen3-8B}
sampling: {backend: vllm}
train: {max_staleness: 1}
ray: {rollout_workers: 8, samplers: 4, sampler_gpus: 1, learners: 2, data_parallel: 2, learner_gpus: 1}
