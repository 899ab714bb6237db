"""A strict imitation of the Hugging Face Hub on loopback, for tests, benchmarks and demonstrations.

It shares no code with the uploader that it tests. The official client checks it in turn.
"""

from .hub import Hub
from .messages import Fault, Reply, Request
from .settings import Settings

__all__ = ["Fault", "Hub", "Reply", "Request", "Settings"]
