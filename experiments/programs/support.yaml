# Trains agents_sdk.py on the file that tickets.py writes. The three desks are one role.
env:
  id: program
  args:
    run: experiments/programs/agents_sdk.py:run
    roles: {triage: ^Hand the ticket, desk: ^File the ticket}
    problems: tickets.jsonl
algorithm: {name: graph_grpo, group_size: 6}
sampling: {max_new_tokens: 48}
roles: {triage: {lr: 2.0e-4}}    # a faster triage may settle on one desk
train: {steps: 32, episodes_per_step: 8, lr: 1.0e-3, schedule: linear}
eval: {every: 0, episodes: all}
