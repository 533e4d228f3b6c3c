"""Plain functions, with no orchestration."""
