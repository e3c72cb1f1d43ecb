from tests.dataset.server import server

__all__ = ["server"]
