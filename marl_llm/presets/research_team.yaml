# A lead, its workers and a citer on generated one-hop questions.
# The workers share an adapter.
# measured: results.md#teams-with-tools
base: r_search
env:
  id: research_team
  args: {hops: 1, hits: 1, max_workers: 2, max_calls: 1}
  max_tokens: 200
sampling: {max_new_tokens: 20}
