"""NVIDIA's driver library, as far as graphc calls it, over the emulator.

Arguments pass through ctypes, so each function gets the integers that the real one would. Work waits in one
queue until the host synchronizes, and misuse raises `Fault`.
"""

import ctypes
import inspect
import re
import threading
import time
from collections import deque
from ctypes import c_float, c_int, c_uint, c_uint8, c_uint64
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from graphc.backends.opencl.cuda.driver import _SIGNATURES

from .memory import Fault

_OUT_OF_MEMORY, _NOT_FOUND = 2, 500
_POOL_BYTES = (5, 7)  # the attributes for what is reserved, and what is used
_NEED_NO_CONTEXT = re.compile("cuInit|cuGetError|cuDevice|cuCtxPush")


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _host_bytes(address, nbytes):
    return np.frombuffer((c_uint8 * nbytes).from_address(address), np.uint8)


class _Call(NamedTuple):
    stage: object
    groups: int
    parameters: list


class Library:
    """Its attributes are the C functions of `Driver`."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, name):
        if not hasattr(self._driver, name):
            raise NotImplementedError(f"the emulated driver lacks {name}")
        method, received = getattr(self._driver, name), threading.local()
        kinds = [c_int if letter == "i" else ctypes.c_void_p for letter in _SIGNATURES[name]]
        inspect.signature(method).bind(*kinds)
        # An exception cannot leave a callback, so this one only converts.
        convert = ctypes.CFUNCTYPE(None, *kinds)(lambda *values: setattr(received, "values", values))

        def function(*arguments):
            if not (self._driver.contexts.depth or _NEED_NO_CONTEXT.match(name)):
                raise Fault(f"{name} is called with no current context")
            convert(*arguments)
            self._driver.calls.append(name)
            return method(*(value or 0 for value in received.values)) or 0

        setattr(self, name, function)
        return function


class _Contexts(threading.local):
    depth = 0


class Driver:
    """`stages` has each kernel by name. `calls` has the names of the latest functions that were called."""

    def __init__(self, machine, stages):
        self.machine, self._memory, self._stages = machine, machine.memory, stages
        self.contexts, self.calls = _Contexts(), deque(maxlen=10_000)
        self._objects, self._handles = {}, count(1)
        self._queue, self._pinned = deque(), {}

    def _new(self, out, kind, **fields):
        self._objects[handle := next(self._handles)] = SimpleNamespace(kind=kind, **fields)
        _put(out, handle)
        return self._objects[handle]

    def _get(self, handle, kind):
        if handle not in self._objects or self._objects[handle].kind != kind:
            raise Fault(f"{handle:#x} is no {kind}")
        return self._objects[handle]

    def _destroy(self, kind, handle):
        self._get(handle, kind)
        del self._objects[handle]

    def _enqueue(self, stream, function, *arguments):
        self._get(stream, "stream")
        self._queue.append(partial(function, *arguments))

    def _drain(self, until=lambda: False):
        try:
            while self._queue and not until():
                self._queue.popleft()()
        except BaseException:
            self._queue.clear()
            raise

    # Devices, contexts, streams and events.

    def cuInit(self, flags):
        pass

    def cuGetErrorString(self, error, out):
        _put(out, {_OUT_OF_MEMORY: b"out of memory", _NOT_FOUND: b"not found"}[error], ctypes.c_char_p)

    def cuDeviceGetCount(self, out):
        _put(out, 1, c_int)

    def cuDeviceGetUuid_v2(self, out, device):
        ctypes.memset(out, 0, 16)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self._new(out, "context")

    def cuCtxPushCurrent_v2(self, context):
        self._get(context, "context")
        self.contexts.depth += 1

    def cuCtxPopCurrent_v2(self, out):
        self.contexts.depth -= 1

    def cuCtxSynchronize(self):
        self._drain()

    def cuStreamCreate(self, out, flags):
        self._new(out, "stream")

    def cuStreamSynchronize(self, stream):
        self._get(stream, "stream")
        self._drain()

    def cuEventCreate(self, out, flags):
        self._new(out, "event", time=None)

    @staticmethod
    def _stamp(event):
        event.time = time.perf_counter()

    def cuEventRecord(self, event, stream):
        self._get(event, "event").time = None
        self._enqueue(stream, self._stamp, self._get(event, "event"))

    def cuEventSynchronize(self, event):
        self._drain(until=lambda: self._get(event, "event").time is not None)

    def cuEventElapsedTime(self, out, start, end):
        _put(out, 1e3 * (self._get(end, "event").time - self._get(start, "event").time), c_float)

    def cuEventDestroy_v2(self, event):
        self._destroy("event", event)

    # Memory.

    def cuMemPoolCreate(self, out, properties):
        self._new(out, "pool")

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self._get(pool, "pool")

    def cuMemPoolGetAttribute(self, pool, attribute, out):
        if attribute not in _POOL_BYTES:
            raise NotImplementedError(f"the emulated driver lacks a pool's attribute {attribute}")
        _put(out, sum(self._memory.allocations.values()))

    def cuMemPoolTrimTo(self, pool, nbytes):
        self._get(pool, "pool")

    def cuMemAllocFromPoolAsync(self, out, nbytes, pool, stream):
        self._get(pool, "pool")
        try:
            _put(out, self._memory.allocate(nbytes))
        except MemoryError:
            return _OUT_OF_MEMORY

    def cuMemFreeAsync(self, address, stream):
        self._enqueue(stream, self._memory.free, address)

    def cuMemHostRegister_v2(self, address, nbytes, flags):
        self._pinned[address] = nbytes

    def cuMemHostUnregister(self, address):
        self._drain()
        del self._pinned[address]

    def _is_pinned(self, address):
        return any(start <= address < start + nbytes for start, nbytes in self._pinned.items())

    def cuMemcpyHtoDAsync_v2(self, target, source, nbytes, stream):
        """Memory that is not pinned is read before this returns."""
        data = _host_bytes(source, nbytes)
        data = data if self._is_pinned(source) else data.copy()
        self._enqueue(stream, np.copyto, self._memory.view(target, nbytes), data)

    def cuMemcpyDtoHAsync_v2(self, target, source, nbytes, stream):
        self._enqueue(stream, np.copyto, _host_bytes(target, nbytes), self._memory.view(source, nbytes))
        if not self._is_pinned(target):
            self._drain()

    def cuMemcpyDtoDAsync_v2(self, target, source, nbytes, stream):
        self._enqueue(stream, np.copyto, self._memory.view(target, nbytes), self._memory.view(source, nbytes))

    # Kernels.

    def cuModuleLoadData(self, out, image):
        self._new(out, "module", names=re.findall(rb"\.entry (\w+)", ctypes.string_at(image)))

    def cuModuleGetFunction(self, out, module, name):
        if ctypes.string_at(name) not in self._get(module, "module").names:
            return _NOT_FOUND
        self._new(out, "function", module=module, name=ctypes.string_at(name).decode())

    def cuModuleUnload(self, module):
        self._destroy("module", module)

    def _call(self, function, sizes, arguments):
        """`sizes` are the grid's, the work-group's, and the bytes of dynamic shared memory."""
        function = self._get(function, "function")
        self._get(function.module, "module")
        stage = self._stages[function.name]
        if list(sizes[1:]) != [1, 1, stage.group_size, 1, 1, 0]:
            raise Fault(f"{function.name} has work-groups of {stage.group_size}, but is given {list(sizes)}")
        widths = [8 if value.is_pointer else value.dtype.itemsize for value in stage.function.parameters]
        places = (c_uint64 * len(widths)).from_address(arguments)
        values = [int.from_bytes(ctypes.string_at(*pair), "little") for pair in zip(places, widths)]
        return _Call(stage, sizes[0], values)

    def cuLaunchKernel(self, function, gx, gy, gz, x, y, z, shared_bytes, stream, arguments, extra):
        call = self._call(function, (gx, gy, gz, x, y, z, shared_bytes), arguments)
        self._enqueue(stream, self.machine.launch, *call)

    # Graphs, which must be chains.

    def _call_of_node(self, address):
        """From a CUDA_KERNEL_NODE_PARAMS."""
        function, arguments = (c_uint64.from_address(address + offset).value for offset in (0, 40))
        return self._call(function, (c_uint * 7).from_address(address + 8)[:], arguments)

    def cuGraphCreate(self, out, flags):
        self._new(out, "graph", nodes={}, edges={})

    def _add_node(self, out, graph, dependencies, count, work):
        self._new(out, "node")
        node, graph = c_uint64.from_address(out).value, self._get(graph, "graph")
        graph.nodes[node] = work
        for before in (c_uint64 * count).from_address(dependencies) if count else ():
            graph.edges[before, node] = False

    def cuGraphAddKernelNode_v2(self, out, graph, dependencies, count, parameters):
        self._add_node(out, graph, dependencies, count, self._call_of_node(parameters))

    def cuGraphAddEventRecordNode(self, out, graph, dependencies, count, event):
        self._add_node(out, graph, dependencies, count, self._get(event, "event"))

    def cuGraphAddDependencies_v2(self, graph, sources, targets, edges, count):
        graph = self._get(graph, "graph")
        ends = zip(*((c_uint64 * count).from_address(address) for address in (sources, targets)))
        for at, pair in enumerate(ends):
            port, _, is_programmatic = ctypes.string_at(edges + 8 * at, 3) if edges else bytes(3)
            if (port or is_programmatic) and not all(isinstance(graph.nodes[end], _Call) for end in pair):
                raise Fault("a programmatic edge must join two kernels")
            graph.edges[pair] = bool(is_programmatic)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        graph = self._get(graph, "graph")
        following = dict(graph.edges.keys())
        chain = list(set(graph.nodes) - set(following.values()))
        while chain and chain[-1] in following:
            chain.append(following.pop(chain[-1]))
        if chain and (len(chain) != len(graph.nodes) or len(graph.edges) != len(chain) - 1):
            raise NotImplementedError("the emulated driver lacks graphs that are not chains")
        early = {target for (_, target), is_programmatic in graph.edges.items() if is_programmatic}
        self._new(out, "executable graph", nodes={node: graph.nodes[node] for node in chain}, early=early)

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, parameters):
        nodes = self._get(executable, "executable graph").nodes
        if not isinstance(nodes.get(node), _Call):
            raise Fault(f"{node:#x} is no kernel of this graph")
        nodes[node] = self._call_of_node(parameters)

    def _replay(self, nodes, early):
        overlapping = []
        for node, work in nodes.items():
            if node not in early:
                self.machine.overlap(overlapping)
                overlapping = []
            if isinstance(work, _Call):
                overlapping.append(work)
            else:
                self._stamp(work)
        self.machine.overlap(overlapping)

    def cuGraphLaunch(self, executable, stream):
        graph = self._get(executable, "executable graph")
        self._enqueue(stream, self._replay, dict(graph.nodes), graph.early)

    def cuGraphExecDestroy(self, executable):
        self._destroy("executable graph", executable)

    def cuGraphDestroy(self, graph):
        for node in self._get(graph, "graph").nodes:
            self._destroy("node", node)
        self._destroy("graph", graph)
