"""`pytest --devsan`: run the tests under devsan, and fail each one for its own findings.

A test is a scope from its setup to its teardown, and its buffers that are still live at
the end are leaks. Two kinds of scope nest in it and hand on their buffers instead: the test's
body, to the test; and the setup of a fixture that outlives the test, to the process.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative

_PROCESS = 0
_REPORT = re.compile(r"==\d+==ERROR: DevSanitizer: .*?^SUMMARY: [^\n]*\n", re.DOTALL | re.MULTILINE)
_FAULT = "\nthe device faulted"
_RESTARTED = "DEVSAN_PYTEST_RESTARTED"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devsan")
    group.addoption(
        "--devsan",
        action="store_true",
        help="check GPU memory with devsan, and fail the tests that misuse or leak it",
    )
    group.addoption(
        "--devsan-arrays",
        action="store_true",
        help="as --devsan with the frameworks' pools off, and an array that a test leaves is a leak",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config,
) -> Generator[None, None, None]:
    # This is before pytest redirects the standard streams, and before a conftest can use a GPU.
    asked = early_config.known_args_namespace
    if (asked.devsan or asked.devsan_arrays) and not _Checker.find():
        _restart_under_devsan(["--pools=off"] if asked.devsan_arrays else [])
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "devsan_keep: the test fills a cache, so its GPU buffers may live until exit",
    )
    if config.getoption("devsan") or config.getoption("devsan_arrays"):
        checker = _Checker.find() or _refuse("devsan is not loaded")
        os.environ.pop(_RESTARTED, None)
        if config.getoption("devsan_arrays"):
            checker.set("array_leaks=1")
        config.pluginmanager.register(_Plugin(checker), "devsan-scopes")
        if config.pluginmanager.hasplugin("xdist"):
            config.pluginmanager.register(_Workers(config), "devsan-workers")


def _refuse(why: str) -> NoReturn:
    raise pytest.UsageError(
        f"--devsan: {why}. Put `devsan run --` in front of the command that starts Python."
    )


def _restart_under_devsan(flags: list[str]) -> NoReturn:
    program = Path(sys.argv[0])
    if not {"pytest", "py.test"} & {
        program.name,
        program.name == "__main__.py" and program.parent.name,
    }:
        _refuse("pytest was called from a program, which must not be started twice")
    if _RESTARTED in os.environ:
        _refuse("this interpreter does not load devsan; `devsan doctor` may say why")
    folders = [sysconfig.get_path("scripts"), str(program.parent), *os.get_exec_path()]
    launcher = shutil.which("devsan", path=os.pathsep.join(folders))
    if not launcher:
        raise pytest.UsageError("--devsan: there is no `devsan` command on the PATH")
    # Unlike sys.argv, this has the interpreter's own flags.
    arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:-1]
    command = [launcher, "run", *flags, "--", sys.executable, *map(os.fsdecode, arguments)]
    os.execve(launcher, command, {**os.environ, _RESTARTED: "1"})


class _Checker:
    """The C API of the library that is loaded in this process."""

    def __init__(self, library: ctypes.CDLL) -> None:
        def function(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))

        scope = ctypes.c_uint64
        self._begin = function("devsan_scope_begin", scope, ctypes.c_char_p)
        self._hand_over = function("devsan_scope_hand_over", None, scope, scope)
        self._end = function("devsan_scope_end", ctypes.c_size_t, scope)
        self._report = function("devsan_scope_report", ctypes.c_char_p)
        self._set = function("devsan_set_options", ctypes.c_char_p, ctypes.c_char_p)

    @classmethod
    def find(cls) -> _Checker | None:
        process = ctypes.CDLL(None)
        return cls(process) if hasattr(process, "devsan_scope_begin") else None

    def set(self, options: str) -> None:
        self._set(options.encode())

    def begin(self, name: str) -> int:
        return int(self._begin(name.encode(errors="replace")))

    def end(self, scope: int, heir: int | None) -> str:
        """Returns the scope's reports. With no `heir`, its live buffers are leaks."""
        if heir is not None:
            self._hand_over(scope, heir)
        return str(self._report(), errors="replace") if self._end(scope) else ""


class _Plugin:
    def __init__(self, checker: _Checker) -> None:
        self._checker = checker
        self._test = _PROCESS
        self._cut_short = False
        self._reports = ""
        self._faulted_in = ""

    def _nested(self, name: str, heir: int) -> Generator[None, Any, Any]:
        scope = self._checker.begin(name)
        try:
            return (yield)
        finally:
            self._reports += self._checker.end(scope, heir)

    def _end_test(self, heir: int | None) -> None:
        if self._test != _PROCESS:
            self._reports += self._checker.end(self._test, heir)
            self._test = _PROCESS

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # Every test ends with a collection. This spares each one the imported frameworks.
        gc.collect()
        gc.freeze()
        try:
            return (yield)
        finally:
            gc.unfreeze()
            self._end_test(_PROCESS)  # Still open after an interrupt or `pytest.exit`.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._end_test(_PROCESS)
        self._test, self._cut_short = self._checker.begin(item.nodeid), False
        if self._faulted_in:
            reason = f"devsan: a fault in {self._faulted_in} ended the GPU context"
            item.add_marker(pytest.mark.skip(reason=reason))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        return (yield from self._nested(f"fixture {request.fixturename}", _PROCESS))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield from self._nested(item.nodeid, self._test)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A test that raised never reached its frees, and its traceback holds its variables.
        self._cut_short |= call.excinfo is not None or not report.passed
        if call.when == "teardown":
            if self._cut_short or item.get_closest_marker("devsan_keep"):
                self._end_test(_PROCESS)
            else:
                _drop_references(item)
                self._end_test(None)
        if self._reports:
            if _FAULT in self._reports:
                self._faulted_in = item.nodeid
                report.devsan_fault = True  # type: ignore[attr-defined]
            _fail(report, self._reports)
            self._reports = ""
        return report


class _Workers:
    """Has xdist replace a worker whose GPU has faulted, which could only skip its other tests."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._faulted: set[str] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if getattr(report, "devsan_fault", False):
            self._faulted.add(report.nodeid)
        is_worker = hasattr(self._config, "workerinput")
        if not (is_worker and self._faulted and report.when == "teardown"):
            return (yield)
        # The report of the crash takes the place of a teardown that has passed.
        if not report.passed:
            yield
        os._exit(1)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if crashitem in self._faulted:
            report.when, report.outcome, report.longrepr = "teardown", "passed", None
            # xdist gives up after a few crashes, and this was none.
            session: Any = self._config.pluginmanager.getplugin("dsession")
            session._failed_nodes_count -= 1


def _drop_references(item: pytest.Item) -> None:
    """Lets the objects that free their buffers in `__del__` die before leaks are counted."""
    # pytest drops the fixtures' values itself, but only once the last report is out.
    getattr(item, "funcargs", {}).clear()
    # It keeps a method's `self` for the whole session, but makes another if it is asked again.
    if vars(item).get("_instance") is not None:
        del vars(item)["_instance"]
        vars(item).pop("_obj", None)
    gc.collect()


def _fail(report: pytest.TestReport, reports: str) -> None:
    if report.failed:
        reports += f"\nThe test failed too:\n{report.longreprtext}"
    summaries = [line for line in reports.splitlines() if line.startswith("SUMMARY: ")]
    headline = summaries[0].removeprefix("SUMMARY: ") if summaries else "DevSanitizer"
    file, line, _ = report.location
    # The summary and a JUnit file show the crash alone. Of a plain text, they would repeat it all.
    report.outcome = "failed"
    report.longrepr = ReprExceptionInfo(
        reprtraceback=ReprTracebackNative([reports]),
        reprcrash=ReprFileLocation(file, (line or 0) + 1, headline),
    )
    report.sections = [(title, _REPORT.sub("", text)) for title, text in report.sections]
    # An expected failure excuses an assertion, not a memory bug.
    vars(report).pop("wasxfail", None)
