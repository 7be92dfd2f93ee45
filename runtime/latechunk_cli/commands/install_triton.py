"""`latechunk install-triton`."""


def install_triton() -> None:
    """Install the private Triton before the first `serve`, and print its directory."""
    from latechunk.server.launcher.private_triton import ensure_private_triton

    print(ensure_private_triton())
