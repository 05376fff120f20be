# Trains agents_sdk.py on the file that tickets.py writes. The three desks are one role.
env:
  id: program
  args:
    run: experiments/programs/agents_sdk.py:run
    roles: {triage: ^Hand the ticket, desk: ^File the ticket}
    problems: tickets.jsonl
algorithm: {name: graph_grpo, group_size: 6}
sampling: {max_new_tokens: 48}
train: {steps: 24, episodes_per_step: 8, lr: 5.0e-4, schedule: linear, warmup_steps: 2}
eval: {every: 0, episodes: all}
