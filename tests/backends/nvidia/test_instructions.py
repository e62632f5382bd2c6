"""The emulator's instructions against the PTX manual's definitions, and the mistakes that it must catch."""

from types import SimpleNamespace

import numpy as np
import pytest

from graphc.backends.opencl.builder import GroupBuilder
from graphc.ir.dtypes import bfloat16, float16, float32, int32, uint8, uint16, uint32
from tests.backends.nvidia.emulator import Fault, Machine
from tests.backends.nvidia.emulator.ptx import tensor_maps

WAIT = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p,[$0],0; @!p bra again; }"


class Kernel(GroupBuilder):
    """One that is written by hand, over arrays."""

    def __init__(self, threads=32):
        super().__init__(threads, int32)
        self.machine, self._arrays = Machine(), {}

    def array(self, value):
        pointer = self.parameter(uint16 if value.dtype in (float16, bfloat16) else value.dtype, pointer=True)
        self._arrays[pointer] = self.machine.memory.upload(value), value.shape, value.dtype
        return pointer

    def shared(self, nbytes, alignment=16):
        return self.address(self.local(uint8, nbytes, alignment), uint32)

    def do(self, text, *inputs):
        self.asm(text, *(self.typed(x, uint32) for x in inputs), touches_memory=True)

    def get(self, text, *inputs, lanes=1, dtype=uint32):
        return self.asm(text, *(self.typed(x, uint32) for x in inputs), results=[(dtype, lanes)])[0]

    @property
    def thread(self):
        return self.convert(self.item, uint32)

    def mbarrier(self, arrivals):
        address = self.shared(8, 8)
        with self.when(self.item.equals(0)):
            self.do(f"mbarrier.init.shared.b64 [$0],{arrivals};", address)
        return address

    def sync_cluster(self):
        self.do("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;")

    def tensor_map(self, pointer, box, swizzle):
        address, shape, dtype = self._arrays[pointer]
        fields = np.zeros(1, tensor_maps.LAYOUT)
        fields["global_address"], fields["rank"], fields["elemtype"] = address, 1, 1
        fields["global_dim"][0, :2], fields["box_dim"][0, :2] = shape[::-1], box[::-1]
        fields["global_stride"], fields["element_stride"] = shape[1] * dtype.itemsize, 1
        fields["swizzle_mode"] = swizzle
        return self.address(self.array(fields.view(uint8)))

    def run(self, result=None, groups=1, cluster=1):
        stage = SimpleNamespace(function=self.function, group_size=self.group_size, cluster=cluster)
        self.machine.launch(stage, groups, [address for address, _, _ in self._arrays.values()])
        return None if result is None else self.machine.memory.read(*self._arrays[result])

    def each_thread(self, value, groups=1, cluster=1):
        """Runs it. The result is (threads, lanes)."""
        result = self.array(np.zeros((groups * self.group_size, value.lanes), value.dtype))
        self.store(result, (self.group * self.group_size + self.item) * value.lanes, value)
        return self.run(result, groups, cluster)


@pytest.mark.parametrize(
    ("text", "inputs", "expected"),
    [
        ("prmt.b32 $0,$1,$2,0x7B40;", (0x83020100, 0x07060504), 0x07FF0400),
        ("lop3.b32 $0,$1,0x000F000F,0x64006400,0xEA;", (0x12345678,), 0x64046408),
        ("fma.rn.f16x2 $0,$1,$2,$3;", (0x40003C00, 0x42004400, 0x3C00BC00), 0x47004200),  # 2*3+1, 1*4-1
        ("sub.rn.bf16x2 $0,$1,$2;", (0x40404080, 0x3F804000), 0x40004000),  # 3-1, 4-2
        ("mul.bf16x2 $0,$1,$2;", (0x40404080, 0xBF804000), 0xC0404100),
        ("cvt.rn.f16x2.f32 $0,0f40000000,0f3F800000;", (), 0x40003C00),
        ("{ .reg .b16 a,b; mov.b32 {a,b},$1; mov.b32 $0,{b,a}; }", (0x12345678,), 0x56781234),
        ("{ .reg .b16 a,b; mov.b32 {a,b},$1; cvt.f32.f16 $0,b; }", (0x40003C00,), 0x40000000),
        ("mul.hi.u32 $0,$1,$2;", (0xAAAAAAAB, 30), 20),
        ("mad.lo.s32 $0,$1,-2,7;", (5,), 2**32 - 3),
        ("bfe.s32 $0,$1,4,4;", (0xE0,), 2**32 - 2),
        ("shr.s32 $0,$1,40;", (0x80000000,), 0xFFFFFFFF),
        ("shf.r.wrap.b32 $0,$1,$2,8;", (0x11223344, 0x55667788), 0x88112233),
        ("dp4a.s32.u32 $0,$1,$2,1;", (0xFF000002, 0xFF000003), 2**32 - 248),
        ("{ .reg .pred p; mov.u32 $0,%laneid; setp.lt.u32 p,$0,3; vote.sync.ballot.b32 $0,p,-1; }", (), 7),
        ("redux.sync.add.u32 $0,$1,-1;", (2,), 64),
        ("{ .reg .pred p; mov.u32 $0,0; up: add.u32 $0,$0,3; setp.lt.u32 p,$0,$1; @p bra up; }", (10,), 12),
    ],
)
def test_arithmetic(text, inputs, expected):
    k = Kernel()
    assert (k.each_thread(k.get(text, *inputs)) == expected).all()


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("down.b32 $0,$1,3,31", lambda lane: lane + 3 if lane < 29 else lane),
        ("up.b32 $0,$1,3,0x1800", lambda lane: lane - 3 if lane % 8 >= 3 else lane),
        ("idx.b32 $0,$1,2,0x1C1F", lambda lane: lane // 4 * 4 + 2),
    ],
)
def test_shuffles(text, source):
    k = Kernel()
    assert k.each_thread(k.get(f"shfl.sync.{text},-1;", k.thread))[:, 0].tolist() == list(
        map(source, range(32))
    )


def _laid_out(matrix, span, is_transposed):
    """Atoms of 8 lines of `span` bytes, those along k outermost; and a descriptor's fields."""
    lines = matrix.T if is_transposed else matrix
    lines = np.pad(lines, [(0, 0), (0, -lines.shape[1] % (span // 2))])
    atoms = lines.reshape(len(lines) // 8, 8, -1, span // 16, 8).swapaxes(1, 2).copy()
    for line in range(8):
        atoms[:, :, line] = atoms[:, :, line, np.arange(span // 16) ^ line * span // 128]
    atoms = atoms if is_transposed else atoms.swapaxes(0, 1)
    along_k, along_rows = atoms[0].nbytes, 8 * span
    leading, stride = (along_rows, along_k) if is_transposed and span > 16 else (along_k, along_rows)
    return atoms.ravel(), leading >> 4 << 16 | stride >> 4 << 32 | (16, 128, 64, 32).index(span) << 62


def _wgmma(a, b, span=128, is_transposed=False, mistake=None):
    k, descriptors = Kernel(128), []
    for matrix in (a, b):
        data, fields = _laid_out(matrix, span, is_transposed)
        source, tile = k.array(data), k.local(uint16, data.size, 1024)
        with k.loop(k.item, data.size, 128) as at:
            k.store(tile, at, k.load(source, at))
        descriptors.append((k.address(tile) & 0x3FFFF) >> 4 | fields)
    if mistake != "no fence":
        k.do("fence.proxy.async.shared::cta;")
    k.barrier()
    sums, flag = k.variable(k.constant(np.nan, float32, len(b) // 2)), int(is_transposed)
    k.do("wgmma.fence.sync.aligned;")
    text = f"wgmma.mma_async.sync.aligned.m64n{len(b)}k16.f32.f16.f16 {{$0}},$1,$2,0,1,1,{flag},{flag};"
    k.asm(text, *descriptors, updates=[sums])
    k.do("wgmma.commit_group.sync.aligned;")
    k.asm(f"wgmma.wait_group.sync.aligned {int(mistake == 'no wait')};", updates=[sums])
    return k.each_thread(sums.get())


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_wgmma_of_every_width_and_layout(span, is_transposed, rng):
    for columns in range(8, 257, 8) if span == 128 else (8, 72, 256):
        a, b = (rng.integers(-4, 5, (rows, 16)).astype(float16) for rows in (64, columns))
        thread, register = np.ogrid[:128, : columns // 2]
        row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
        column = register // 4 * 8 + thread % 4 * 2 + register % 2
        np.testing.assert_array_equal(_wgmma(a, b, span, is_transposed), (a @ b.T)[row, column])


@pytest.mark.parametrize(
    ("mistake", "message"), [("no fence", "no fence.proxy.async"), ("no wait", "has not been waited for")]
)
def test_a_wgmma_that_is_not_synchronized_is_a_fault(mistake, message):
    with pytest.raises(Fault, match=message):
        _wgmma(np.ones((64, 16), float16), np.ones((8, 16), float16), mistake=mistake)


def test_a_multicast_reaches_every_work_group_of_its_cluster_with_zeros_outside():
    k, matrix = Kernel(), np.arange(1, 49, dtype=uint16).reshape(6, 8)
    described, tile, barrier = k.tensor_map(k.array(matrix), (8, 8), 0), k.shared(256, 128), k.mbarrier(1)
    rank = k.get("mov.u32 $0,%cluster_ctarank;")
    k.sync_cluster()
    with k.when(k.item.equals(0)):
        k.do("mbarrier.arrive.expect_tx.shared.b64 _,[$0],256;", barrier)
        text = (
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        )
        inputs = tile + rank * 128, described, rank * 8 - 4, barrier, k.constant(3, uint16)
        k.do(text + " [$0],[$1,{0,$2}],[$3],$4;", *inputs)
    k.do(WAIT, barrier)
    found = k.each_thread(k.get("ld.shared.v2.b32 {$0},[$1];", tile + k.thread * 8, lanes=2), 4, 2)
    np.testing.assert_array_equal(
        found.view(uint16).reshape(4, 16, 8), [np.pad(matrix, [(4, 6), (0, 0)])] * 4
    )


def _exchange(synchronizes=True):
    k = Kernel()
    words, barrier = k.shared(128), k.mbarrier(32)
    if synchronizes:
        k.sync_cluster()
    other = k.get("mov.u32 $0,%cluster_ctarank;") ^ 1
    there = [k.get("mapa.shared::cluster.u32 $0,$1,$2;", x, other) for x in (words + k.thread * 4, barrier)]
    k.do("st.shared::cluster.u32 [$0],$1;", there[0], k.convert(k.group * 32 + k.item, uint32))
    k.do("mbarrier.arrive.release.cluster.shared::cluster.b64 _,[$0];", there[1])
    k.do(WAIT, barrier)
    return k.each_thread(k.get("ld.shared.u32 $0,[$1];", words + k.thread * 4), 4, 2)


def test_work_groups_of_a_cluster_write_to_each_other():
    np.testing.assert_array_equal(_exchange()[:, 0], np.arange(128) ^ 32)
    with pytest.raises(Fault, match="has initialized no mbarrier"):
        _exchange(synchronizes=False)


def _stored_matrices(transpose="", waits=True):
    """Thread `t` has the pair of numbers from 2 * t of each matrix, which start 64 apart."""
    k = Kernel()
    result, tile = k.array(np.zeros((7, 40), uint16)), k.shared(1024, 1024)
    line = k.thread & 7
    for half in (0, 4):
        numbers = k.splat(k.thread * 2, 4) + (k.ramp(4, uint32) + half) * 64
        place = tile + line * 128 + (((k.thread >> 3) + half) ^ line) * 16
        k.do(
            f"stmatrix.sync.aligned.m8n8.x4{transpose}.shared.b16 [$0],{{$1}};",
            place,
            numbers | (numbers + 1) << 16,
        )
    k.do("fence.proxy.async.shared::cta; bar.warp.sync -1;")
    described = k.tensor_map(result, (8, 64), 3)
    with k.when(k.item.equals(0)):
        k.do("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0,{0,0}],[$1];", described, tile)
        k.do(f"cp.async.bulk.commit_group; cp.async.bulk.wait_group.read {int(not waits)};")
    return k.run(result)


def test_a_tensor_store_undoes_the_swizzle_and_stops_at_the_edges():
    matrices = np.arange(512).reshape(8, 8, 8)
    np.testing.assert_array_equal(_stored_matrices(), np.hstack(matrices)[:7, :40])
    np.testing.assert_array_equal(_stored_matrices(".trans"), np.hstack(matrices.mT)[:7, :40])
    with pytest.raises(Fault, match=r"ends before cp\.async\.bulk\.wait_group"):
        _stored_matrices(waits=False)


def test_bulk_copies_go_both_ways():
    k, values = Kernel(), np.arange(64, dtype=float32)
    source, result, tile, barrier = k.array(values), k.array(values), k.shared(256), k.mbarrier(1)
    with k.when(k.item.equals(0)):
        k.do("mbarrier.arrive.expect_tx.shared.b64 _,[$0],256;", barrier)
        text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0],[$1],256,[$2];"
        k.do(text, tile, k.address(source), barrier)
        k.do(WAIT, barrier)
        k.do("cp.async.bulk.global.shared::cta.bulk_group [$0],[$1+128],128;", k.address(result), tile)
        k.do(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0+128],[$1],128;",
            k.address(result),
            tile,
        )
        k.do("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")
    np.testing.assert_array_equal(k.run(result), [*values[32:], *(values[32:] + values[:32])])


def test_a_copy_lands_only_when_its_group_is_waited_for():
    k = Kernel()
    source = k.address(k.advance(k.array(np.arange(1, 65, dtype=uint32)), k.item * 2))
    own = k.shared(512) + k.thread * 16
    k.do("cp.async.ca.shared.global [$0],[$1],8,4; cp.async.commit_group;", own, source)
    k.do(
        "cp.async.ca.shared.global [$0+8],[$1+4],4; cp.async.commit_group; cp.async.wait_group 1;",
        own,
        source,
    )
    found = k.each_thread(k.get("ld.shared.v4.b32 {$0},[$1];", own, lanes=4))
    assert found[:, :3].tolist() == [[2 * thread + 1, 0, 0xFFFFFFFF] for thread in range(32)]


def test_loads_extend_by_their_type():
    k, values = Kernel(), np.arange(-64, 64, dtype="int8")
    own = k.address(k.advance(k.array(values), k.item * 4))
    loads = ["nc.L1::no_allocate.s8 $0,[$1+1]", "cg.u8 $0,[$1]", "s16 $0,[$1+2]"]
    found = k.each_thread(k.joined([k.get(f"ld.global.{text};", own, dtype=int32) for text in loads]))
    np.testing.assert_array_equal(
        found.T, [values[1::4], values.view(uint8)[::4], values.view("int16")[1::2]]
    )


def test_work_groups_wait_for_each_other_through_atomics():
    k = Kernel(64)
    counter = k.address(k.array(np.zeros(1, uint32)))
    ticket = k.get("atom.acq_rel.gpu.global.add.u32 $0,[$1],1;", counter)
    with k.repeat(k.constant(True, np.dtype(bool))) as going:
        going.set(k.get("ld.acquire.gpu.global.u32 $0,[$1];", counter) < 192)
    assert sorted(k.each_thread(ticket, 3)[:, 0]) == list(range(192))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ld.global.u32 $0,[$1+64];", r"`ld\.global\.u32 .*is outside every allocation"),
        ("ld.global.u32 $0,[$1+2];", "is not aligned to 4 bytes"),
        ("st.shared.u32 [$2+64],0;", "shared address .* is outside every allocation"),
        ("ld.shared.u32 $0,[$2+-4];", "shared address .* is outside every allocation"),
        ("mapa.shared::cluster.u32 $0,$2,1;", "has no rank 1"),
        ("bar.sync 1,96;", r"deadlock:\n.*warp 0 waits at `bar\.sync 1,96`.*2 warps have arrived\n.*warp 1"),
        (WAIT.replace("$0", "$3"), r"deadlock:\n.*try_wait.*lacking 5 of 5 arrivals"),
        ("mbarrier.arrive.shared.b64 _,[$3],6;", "more than its 5 arrivals"),
        ("{ .reg .pred p; elect.sync _|p,-1; @p shfl.sync.idx.b32 $0,$2,0,31,-1; }", "member mask"),
    ],
)
def test_a_mistake_is_a_fault_that_names_it(text, message):
    k = Kernel(64)
    inputs = k.address(k.array(np.zeros(64, uint8))), k.shared(64), k.mbarrier(5)
    k.barrier()
    k.get(text, *inputs)
    with pytest.raises(Fault, match=message):
        k.run()


@pytest.mark.parametrize(("waits", "seen"), [(True, 7), (False, 0)])
def test_an_overlapped_launch_sees_the_last_ones_results_only_after_waiting(waits, seen):
    machine, calls = Machine(), []
    address = machine.memory.upload(np.zeros(2, uint32))
    for at in (0, 1):
        k = GroupBuilder(32, int32)
        cells = k.parameter(uint32, pointer=True)
        early = k.load(cells, 0)
        k.asm("griddepcontrol.wait; griddepcontrol.launch_dependents;")
        k.store(cells, at, (k.load(cells, 0) if waits else early) if at else k.constant(7, uint32))
        calls.append((SimpleNamespace(function=k.function, group_size=32, cluster=1), 1, [address]))
    machine.overlap(calls)
    assert machine.memory.read(address, 2, uint32).tolist() == [7, seen]


def test_a_false_promise_of_alignment_is_a_fault():
    k = Kernel()
    k.load(k.array(np.zeros(64, float32)), k.multiple_of(k.item, 4), 4)
    with pytest.raises(Fault, match="not aligned to 16 bytes"):
        k.run()


def test_an_unknown_modifier_is_refused():
    k = Kernel()
    k.get("add.sat.s32 $0,1,2;")
    with pytest.raises(NotImplementedError, match=r"\.sat"):
        k.run()
