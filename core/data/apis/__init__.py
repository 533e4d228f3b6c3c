"""The requests of each API that vLLM serves, read as vLLM reads them, and the replies that logs keep."""
