"""A server as a process: its port, its log, and its end."""
