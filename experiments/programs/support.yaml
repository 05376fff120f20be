# Trains agents_sdk.py on the file that tickets.py writes. The three desks are one role.
env:
  id: program
  args:
    run: experiments/programs/agents_sdk.py:run
    roles: {triage: ^Hand the ticket, desk: ^File the ticket}
    problems: tickets.jsonl
algorithm: {group_size: 6, entropy_bonus: 0.2}    # without the bonus, triage may settle on one desk
sampling: {max_new_tokens: 48}
train: {steps: 28, episodes_per_step: 8, lr: 5.0e-4}
eval: {every: 0, episodes: all}
