"""Windows: a Job Object holds the tree, and the system kills it when the server's handle closes."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import wintypes
from pathlib import Path

import psutil

from .tree import CLOSE_WAIT_S, KILL_WAIT_S, PROCESS_ERRORS, Launch, ProcessTree

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_PROCESS_TERMINATE_AND_SET_QUOTA = 0x0101
_PROCESS_TERMINATE_AND_QUERY = 0x0401
_WAIT_TIMEOUT = 0x102
_FILE_APPEND_DATA_AND_READ_ATTRIBUTES = 0x0084
_SYNCHRONIZE = 0x00100000
_FILE_SHARE_ALL = 0x7
_OPEN_EXISTING = 3
_LIMIT_DIE_ON_UNHANDLED_EXCEPTION = 0x0400  # No error dialog keeps a crashed compiler alive.
_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
_CLASS_ACCOUNTING = 1
_CLASS_PROCESS_IDS = 3
_CLASS_EXTENDED_LIMITS = 9
_TICKS_PER_SECOND = 10_000_000
_MAX_PROCESSES = 4096
_SATURATED_PERCENT = 95
_LOAD_SAMPLE_S = 0.05


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("PerProcessUserTimeLimit", ctypes.c_int64),
        ("PerJobUserTimeLimit", ctypes.c_int64),
        ("LimitFlags", ctypes.c_uint32),
        ("MinimumWorkingSetSize", ctypes.c_size_t),
        ("MaximumWorkingSetSize", ctypes.c_size_t),
        ("ActiveProcessLimit", ctypes.c_uint32),
        ("Affinity", ctypes.c_size_t),
        ("PriorityClass", ctypes.c_uint32),
        ("SchedulingClass", ctypes.c_uint32),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("BasicLimitInformation", _BasicLimits),
        ("IoInfo", ctypes.c_uint64 * 6),
        ("ProcessMemoryLimit", ctypes.c_size_t),
        ("JobMemoryLimit", ctypes.c_size_t),
        ("PeakProcessMemoryUsed", ctypes.c_size_t),
        ("PeakJobMemoryUsed", ctypes.c_size_t),
    )


class _Accounting(ctypes.Structure):
    _fields_ = (
        ("TotalUserTime", ctypes.c_int64),
        ("TotalKernelTime", ctypes.c_int64),
        ("ThisPeriodTotalUserTime", ctypes.c_int64),
        ("ThisPeriodTotalKernelTime", ctypes.c_int64),
        ("TotalPageFaultCount", ctypes.c_uint32),
        ("TotalProcesses", ctypes.c_uint32),
        ("ActiveProcesses", ctypes.c_uint32),
        ("TotalTerminatedProcesses", ctypes.c_uint32),
    )


class _ProcessIds(ctypes.Structure):
    _fields_ = (
        ("NumberOfAssignedProcesses", ctypes.c_uint32),
        ("NumberOfProcessIdsInList", ctypes.c_uint32),
        ("ProcessIdList", ctypes.c_size_t * _MAX_PROCESSES),
    )


def _load_kernel32() -> ctypes.WinDLL:
    """A private copy with declared types: without them ctypes cuts handles to 32 bits."""
    library = ctypes.WinDLL("kernel32", use_last_error=True)
    handle, dword, pointer, boolean = wintypes.HANDLE, wintypes.DWORD, wintypes.LPVOID, wintypes.BOOL
    for name, result, arguments in (
        ("AssignProcessToJobObject", boolean, (handle, handle)),
        ("CloseHandle", boolean, (handle,)),
        ("CreateFileW", handle, (wintypes.LPCWSTR, dword, dword, pointer, dword, dword, handle)),
        ("CreateJobObjectW", handle, (pointer, wintypes.LPCWSTR)),
        ("IsProcessInJob", boolean, (handle, handle, pointer)),
        ("OpenProcess", handle, (dword, boolean, dword)),
        ("QueryInformationJobObject", boolean, (handle, ctypes.c_int, pointer, dword, pointer)),
        ("SetInformationJobObject", boolean, (handle, ctypes.c_int, pointer, dword)),
        ("TerminateJobObject", boolean, (handle, wintypes.UINT)),
        ("TerminateProcess", boolean, (handle, wintypes.UINT)),
        ("WaitForSingleObject", dword, (handle, dword)),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


_kernel32 = _load_kernel32()


class WindowsTree(ProcessTree):
    def __init__(self, launch: Launch) -> None:
        self._low_priority = launch.low_priority
        self._job = _checked(_kernel32.CreateJobObjectW(None, None))
        try:
            limits = _ExtendedLimits()
            limits.BasicLimitInformation.LimitFlags = _LIMIT_KILL_ON_JOB_CLOSE | _LIMIT_DIE_ON_UNHANDLED_EXCEPTION
            size = ctypes.sizeof(limits)
            _checked(_kernel32.SetInformationJobObject(self._job, _CLASS_EXTENDED_LIMITS, ctypes.byref(limits), size))
            self._process = _start_suspended(launch)
            self.pid = self._process.pid
            self._enter_job_and_resume()
        except BaseException:
            _kernel32.CloseHandle(self._job)
            raise

    def _enter_job_and_resume(self) -> None:
        """The command runs no instruction outside the job, so no child of it can start outside either."""
        try:
            handle = _checked(_kernel32.OpenProcess(_PROCESS_TERMINATE_AND_SET_QUOTA, False, self.pid))
            try:
                _checked(_kernel32.AssignProcessToJobObject(self._job, handle))
            finally:
                _kernel32.CloseHandle(handle)
            psutil.Process(self.pid).resume()
        except PROCESS_ERRORS as error:
            self._process.kill()
            self._process.wait()
            raise OSError(f"it could not be put into a Job Object: {error}") from error

    def poll(self) -> int | None:
        return self._process.poll()

    def members(self) -> list[psutil.Process]:
        found = []
        for pid in self._process_ids():
            with suppress(*PROCESS_ERRORS):
                process = psutil.Process(pid)
                # The hidden console must last as long as the command does.
                if process.name().lower() != "conhost.exe":
                    found.append(process)
        return found

    def cpu_seconds(self, members: list[psutil.Process]) -> float:
        totals = _Accounting()
        self._query(_CLASS_ACCOUNTING, totals)
        return float(totals.TotalUserTime + totals.TotalKernelTime) / _TICKS_PER_SECOND

    def memory_bytes(self, members: list[psutil.Process], cap: int) -> int:
        total = 0
        for process in members:
            with suppress(*PROCESS_ERRORS):
                info = process.memory_info()
                # The working set includes shared DLLs, and private bytes include what CUDA commits and never touches.
                total += min(info.rss, info.private)
        return total

    def wants_cpu(self, members: list[psutil.Process]) -> bool:
        """Windows gives a lower priority no share of a busy processor, so a stall shows only while one is free."""
        return self._low_priority and psutil.cpu_percent(_LOAD_SAMPLE_S) >= _SATURATED_PERCENT

    def kill_descendants(self) -> None:
        deadline = time.monotonic() + KILL_WAIT_S
        while time.monotonic() < deadline:
            with self._running([each.pid for each in self.members() if each.pid != self.pid]) as handles:
                if not handles:
                    return
                for handle in handles:
                    _kernel32.TerminateProcess(handle, 1)
                _await_ends(handles, deadline)

    def kill(self) -> None:
        self._terminate(KILL_WAIT_S)

    def close(self) -> None:
        self._terminate(CLOSE_WAIT_S)
        _kernel32.CloseHandle(self._job)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_WAIT_S)

    def _terminate(self, timeout_s: float) -> None:
        """Termination only begins here. The job's count of processes does not say when their files are closed."""
        deadline = time.monotonic() + timeout_s
        with self._running(self._process_ids()) as handles:
            _kernel32.TerminateJobObject(self._job, 1)
            _await_ends(handles, deadline)
        with self._running(self._process_ids()) as started_meanwhile:
            _await_ends(started_meanwhile, deadline)

    @contextmanager
    def _running(self, pids: list[int]) -> Iterator[list[int]]:
        """Handles of those that still run in the job. Windows soon gives an ended process's id to a stranger."""
        access = _PROCESS_TERMINATE_AND_QUERY | _SYNCHRONIZE
        handles = [handle for pid in pids if (handle := _kernel32.OpenProcess(access, False, pid))]
        try:
            yield [handle for handle in handles if self._runs_in_job(handle)]
        finally:
            for handle in handles:
                _kernel32.CloseHandle(handle)

    def _runs_in_job(self, handle: int) -> bool:
        inside = wintypes.BOOL()
        _kernel32.IsProcessInJob(handle, self._job, ctypes.byref(inside))
        return bool(inside) and bool(_kernel32.WaitForSingleObject(handle, 0) == _WAIT_TIMEOUT)

    def _process_ids(self) -> list[int]:
        ids = _ProcessIds()
        self._query(_CLASS_PROCESS_IDS, ids)
        return list(ids.ProcessIdList[: ids.NumberOfProcessIdsInList])

    def _query(self, info_class: int, into: ctypes.Structure) -> None:
        _kernel32.QueryInformationJobObject(self._job, info_class, ctypes.byref(into), ctypes.sizeof(into), None)


def _await_ends(handles: list[int], deadline: float) -> None:
    for handle in handles:
        _kernel32.WaitForSingleObject(handle, max(0, int((deadline - time.monotonic()) * 1000)))


def _start_suspended(launch: Launch) -> subprocess.Popen[bytes]:
    command, env = list(launch.command), dict(launch.env)
    base_python = getattr(sys, "_base_executable", sys.executable)
    if os.path.normcase(command[0]) == os.path.normcase(sys.executable) != os.path.normcase(base_python):
        # A virtual environment's python.exe only launches the real one, which `kill_descendants` would then end.
        command[0], env["__PYVENV_LAUNCHER__"] = base_python, sys.executable
    flags = _CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    if launch.low_priority:
        flags |= subprocess.BELOW_NORMAL_PRIORITY_CLASS
    log = _open_for_appending(launch.log_path)
    try:
        return subprocess.Popen(
            command, env=env, cwd=launch.cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log, creationflags=flags
        )
    finally:
        os.close(log)


def _open_for_appending(path: Path) -> int:
    """O_APPEND is emulated by the C runtime and not inherited. A handle that may only append is."""
    import msvcrt

    access = _FILE_APPEND_DATA_AND_READ_ATTRIBUTES | _SYNCHRONIZE
    handle = _kernel32.CreateFileW(str(path), access, _FILE_SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
