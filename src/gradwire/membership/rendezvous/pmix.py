"""A rendezvous store over PMIx, the channel by which mpirun's processes find one another.

MPI itself is not initialised, so the script remains free to use it. The structures below are fixed by
the PMIx standard.
"""

import contextlib
import ctypes
import shutil
from functools import partial
from pathlib import Path

from gradwire.errors import DeadlineError, PeerError
from gradwire.runtime.clock import Deadline
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background

_LIBRARY = "libpmix.so.2"
_KEY = b"gradwire.invitation"
_BOOL, _STRING = 1, 3
_GLOBAL_SCOPE = 3


class _PmixProcess(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _PmixData(ctypes.Union):
    _fields_ = (("flag", ctypes.c_bool), ("string", ctypes.c_char_p), ("largest", ctypes.c_void_p * 3))


class _PmixValue(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _PmixData))


class _PmixInfo(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _PmixValue))


class PmixStore:
    """Posting and reading meet in a barrier, so every process must do one of them, once."""

    whereabouts = "through PMIx"

    def __init__(self, library: ctypes.CDLL, namespace: bytes, timeout_s: float) -> None:
        self._library = library
        self._poster = _PmixProcess(namespace, 0)
        self._timeout_s = timeout_s

    @classmethod
    def connect(cls, timeout_s: float) -> "PmixStore | None":
        """None where there is no PMIx library that the launcher will talk to."""
        mpirun = shutil.which("mpirun")
        beside_mpirun = [Path(mpirun).resolve().parent.parent / "lib" / _LIBRARY] if mpirun else []
        for path in [*beside_mpirun, _LIBRARY]:
            with contextlib.suppress(OSError):
                library, ourselves = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL), _PmixProcess()
                if library.PMIx_Init(ctypes.byref(ourselves), None, ctypes.c_size_t(0)) == 0:
                    # PMIx counts its users. Finishing early would break an MPI_Init that comes later.
                    context.on_exit(Stage.ENGINE, partial(library.PMIx_Finalize, None, ctypes.c_size_t(0)))
                    return cls(library, ourselves.namespace, timeout_s)
        return None

    def post(self, invitation: bytes) -> None:
        value = _PmixValue(_STRING, _PmixData(string=invitation))
        _check("Put", self._library.PMIx_Put(ctypes.c_uint8(_GLOBAL_SCOPE), _KEY, ctypes.byref(value)))
        self._exchange()

    def read(self) -> bytes | None:
        self._exchange()
        value = ctypes.POINTER(_PmixValue)()
        status = self._library.PMIx_Get(
            ctypes.byref(self._poster), _KEY, None, ctypes.c_size_t(0), ctypes.byref(value)
        )
        _check("Get", status)
        return bytes(value.contents.data.string)

    def withdraw(self) -> None:
        """PMIx forgets the job's data when the job ends."""

    def _exchange(self) -> None:
        collect = _PmixInfo(b"pmix.collect", 0, _PmixValue(_BOOL, _PmixData(flag=True)))
        arguments = None, ctypes.c_size_t(0), ctypes.byref(collect), ctypes.c_size_t(1)
        _check("Commit", self._library.PMIx_Commit())
        # In a thread, because not every launcher honours PMIx's own timeout.
        fence = Background("pmix", self._library.PMIx_Fence, *arguments, awaits_result=True)
        if not Deadline(self._timeout_s).wait(fence.join):
            raise DeadlineError(
                f"not every rank called gw.init() within {self._timeout_s:g} s; "
                "check that all do, or raise GRADWIRE_START_TIMEOUT_S"
            )
        _check("Fence", fence.result())


def _check(call: str, status: int) -> None:
    if status != 0:
        raise PeerError(f"the workers could not find one another: PMIx_{call} gave status {status}")
