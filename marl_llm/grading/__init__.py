"""Math and code graders."""
