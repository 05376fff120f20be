# at_grpo_paper on a running Ray cluster with sixteen 80 GB GPUs: eight sample, and four learn for each role.
# It has not been run.
model: {name: Qwen/Qwen3-8B, context: 6144}
lora: {rank: 16, alpha: 32}
env: {id: plan_path, args: {team: tool, size: 10, wall_density: 0.22, max_turns: 5}}
roles:
  tool: {chat_template_args: {enable_thinking: false}}
  planner: {chat_template_args: {enable_thinking: false}}
algorithm: {name: at_grpo, group_size: 8, lookahead: none, minibatches: 2}
sampling: {backend: vllm, temperature: 1.0, max_new_tokens: 2048}
train: {steps: 200, episodes_per_step: 32, lr: 5.0e-6, warmup_steps: 10, schedule: cosine, max_staleness: 1}
ray:
  address: auto
  rollout_workers: 16
  samplers: 8
  sampler_gpus: 1
  learners: 2
  data_parallel: 4
  learner_gpus: 1
