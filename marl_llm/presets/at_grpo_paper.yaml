# AT-GRPO on Plan-Path at its paper's scale, with an adapter for each role.
# It follows stateful_L2_lora.yaml of PettingLLMs at a054fb1.
# "The papers' presets" in docs/algorithms.md lists what differs. It needs a large GPU, and has not been run.
model: {name: Qwen/Qwen3-1.7B, context: 6144}
lora: {rank: 16, alpha: 32}
env: {id: plan_path, args: {team: tool, size: 10, wall_density: 0.22, max_turns: 5}}
roles:
  tool: {chat_template_args: {enable_thinking: false}}
  planner: {chat_template_args: {enable_thinking: false}}
algorithm: {name: at_grpo, group_size: 8, lookahead: none, minibatches: 2}
sampling: {temperature: 1.0, max_new_tokens: 2048}
train: {steps: 200, episodes_per_step: 32, lr: 5.0e-6, warmup_steps: 10, schedule: cosine}
