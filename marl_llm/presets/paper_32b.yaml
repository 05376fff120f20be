# at_grpo_paper with Qwen3-32B on one node with eight 80 GB GPUs: the learner is sharded over four, and vLLM
# splits the model over the others. It has not been run.
model: {name: Qwen/Qwen3-32B, context: 6144}
lora: {rank: 16, alpha: 32}
env: {id: plan_path, args: {team: tool, size: 10, wall_density: 0.22, max_turns: 5}}
roles:
  tool: {chat_template_args: {enable_thinking: false}}
  planner: {chat_template_args: {enable_thinking: false}}
algorithm: {name: at_grpo, group_size: 8, lookahead: none, minibatches: 2}
sampling: {backend: vllm, temperature: 1.0, max_new_tokens: 2048, devices: [4, 5, 6, 7]}
train: {steps: 200, episodes_per_step: 32, lr: 5.0e-6, warmup_steps: 10, schedule: cosine, max_staleness: 1, devices: [0, 1, 2, 3]}
