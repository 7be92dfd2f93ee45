"""`latechunk engine`."""

from typing import Annotated

from latechunk.errors import require_extra
from latechunk.utils.options import Option


# Deployed repositories run this command, so its name and its flag must not change.
def run_engine(
    *, socket_fd: Annotated[int, Option("The file descriptor of the proxy's socket.")]
) -> int:
    """Run the engine process. The proxy in Triton starts this command."""
    with require_extra("cpu"):  # `main` can call this function directly
        from latechunk.server.backend import main

        return main.run_engine(socket_fd)
