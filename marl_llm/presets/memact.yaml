# An agent that searches and prunes its own context, on generated two-hop questions.
# measured: results.md#teams-with-tools
base: r_search
env:
  id: memact
  args: {hops: 2, hits: 2, max_calls: 4}
