"""The `plan_path` environment: mazes, for one of three teams."""
