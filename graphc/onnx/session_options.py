"""ONNX Runtime's options and module-level settings. Most tune its own machinery, and change nothing here."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from graphc.errors import UsageError


class GraphOptimizationLevel(IntEnum):
    """graphc optimizes at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """graphc runs one kernel at a time, on all its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """graphc plans its own order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise UsageError(f"the options have no entry {key!r}")
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` is the number of threads, or 0 for all cores. Dims may be fixed by name."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _dims: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size


@dataclass(slots=True)
class RunOptions:
    """With `terminate`, a run does not start."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _without_effect(*arguments: object, **options: object) -> None:
    """graphc keeps no log, sends no telemetry and needs none of CUDA's libraries loaded ahead."""


set_default_logger_severity = set_default_logger_verbosity = _without_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
