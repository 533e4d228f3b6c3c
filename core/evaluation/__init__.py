"""Quality and speed over HTTP, and the gate."""
