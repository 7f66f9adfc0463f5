"""Joins the parts of the plugin."""

import ctypes
from typing import Any

from hlocc.pjrt.bridge import Bridge
from hlocc.pjrt.client import Client
from hlocc.pjrt.executables import Executables
from hlocc.pjrt.profiler import Profiler
from hlocc.pjrt.transfers import Transfers


class Plugin:
    def __init__(self) -> None:
        self.client = Client()
        executables = Executables(self.client)
        servers = [self.client, executables, Transfers(self.client), Profiler(self.client, executables)]
        self._bridge = Bridge(servers, executables.explain)

    def capsule(self) -> Any:
        # JAX still calls while Python exits, so nothing that it points into may ever be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        return make(self._bridge.api(), self._bridge.text("pjrt_c_api")[0], None)
