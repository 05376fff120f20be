# at_grpo_paper on one 80 GB GPU, which vLLM and the learner take turns on.
# It has not been run.
base: at_grpo_paper
sampling: {backend: vllm}
