"""Games in which each agent has a payoff of its own."""
