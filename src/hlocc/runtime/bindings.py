"""C function pointers into a shared library, or into a Python object that stands in for one."""

import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any


class Bindings:
    """A stand-in's methods get their arguments as C passes them. One that raises returns `failure_status`."""

    def __init__(self, library: object, failure_status: int) -> None:
        self._library, self._failure_status = library, failure_status
        self._raised = threading.local()
        self.calls: Counter[str] = Counter()  # of a stand-in

    def bind(self, symbol: str, result: Any, parameters: Sequence[Any]) -> Any:
        prototype, found = ctypes.CFUNCTYPE(result, *parameters), getattr(self._library, symbol)
        if isinstance(self._library, ctypes.CDLL):
            return ctypes.cast(found, prototype)
        return prototype(self._guarded(symbol, found))

    def take_exception(self) -> BaseException | None:
        """What a stand-in last raised on this thread. It waits here, since it cannot cross C code."""
        raised: BaseException | None = self._raised.__dict__.pop("exception", None)
        return raised

    def _guarded(self, symbol: str, method: Callable[..., int | None]) -> Callable[..., int]:
        def call(*arguments: object) -> int:
            self.calls[symbol] += 1
            try:
                return method(*[argument or 0 for argument in arguments]) or 0
            except BaseException as exception:
                self._raised.exception = exception
                return self._failure_status

        return call
