"""Ray: the same samplers, rollouts and learners behind actors."""
