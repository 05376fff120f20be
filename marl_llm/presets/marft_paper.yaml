# MARFT with the defaults of its reference code.
# Those are of commit 1beacdb. Give problems with env.args.problems=FILE.
# "The papers' presets" in docs/algorithms.md lists what differs. It needs a large GPU, and has not been run.
model: {name: Qwen/Qwen2.5-3B-Instruct}
lora: {rank: 8, alpha: 16, targets: [q_proj, v_proj]}
env:
  id: workflow
  args:
    roles:
      reasoner: Work out how to solve the problem, step by step.
      actor: Finish the solution, and put the final answer in \boxed{}.
algorithm:
  name: marft
  group_size: 1
  gamma: 0.99
  gae_lambda: 0.95
  entropy_bonus: 0.01
  epochs: 5
  minibatches: 4
  max_update_kl: 1.0e-3
  critic: {lr: 5.0e-4, epochs: 20}
sampling: {temperature: 0.5, max_new_tokens: 256}
train: {steps: 500, episodes_per_step: 32, lr: 5.0e-7, max_grad_norm: 0.5, weight_decay: 0, adam_epsilon: 1.0e-5}
