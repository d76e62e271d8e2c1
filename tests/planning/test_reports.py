"""Reading the compiler's text, cut down from what libtpu wrote."""

import pytest

from paxml_exps.compiler import hlo, reports
from paxml_exps.planning.hardware import GIB

PROGRAM = """\
%more (p: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(13)
  ROOT %lt = pred[] compare(%i, %limit), direction=LT
}

%fused_start (p: bf16[2,8]) -> bf16[8,8] {
  ROOT %g.1 = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather(%p), channel_id=3, dimensions={0}
}

%fused_done (p: bf16[2,8]) -> bf16[8,8] {
  ROOT %g.2 = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather(%p), channel_id=3, dimensions={0}
}

%layer (p: (s32[])) -> (s32[]) {
  %a = bf16[8,8] fusion(%x), kind=kCustom, calls=%fused_start
  %b = bf16[8,8] fusion(%a), kind=kCustom, calls=%fused_done
  %s = (f32[4]{0}, f32[4]{0}, u32[]{:S(2)}) collective-permute-start(%x), channel_id=4
  %d = f32[4]{0} collective-permute-done(%s)
}

ENTRY %main (p: f32[4]) -> f32[4] {
  %w = (s32[]) while(%t), condition=%more, body=%layer, metadata={op_name="while"}
  %r = (f32[4]{0}, f32[2]{0}) all-reduce(%x, %y), channel_id=5, to_apply=%add
  %n = (f32[5]{0}, u32[]{:S(2)}, token[]) send(%x, %token), channel_id=6, is_host_transfer=true
}
"""
USAGE = """\
Memory Space: default (color=0)
Total bytes: 5000 (4.88KiB)
  cumulative_size;       size;       offset; used_by_n_values; shapes_list
   2.00KiB( 50%);   2.00KiB;  0;  2; pred[8], f32[16,32]
   3.00KiB( 75%);   1.00KiB;  2048;  1; bf16[16,32]
Memory Space: 1 (color=1)
Total bytes: 70 (70B)
   70B(100%);   70B;  0;  1; pred[70]
"""
ASSIGNMENT = """\
allocation 0: size 1900, parameter 0, shape |f32[475]| at ShapeIndex {}, maybe-live-out:
allocation 1: size 70, color 1, preallocated-temp:
allocation 2: size 3072, preallocated-temp:
"""


def test_collectives_count_once_for_each_turn_of_their_loop():
    assert hlo.collectives(PROGRAM) == [
        hlo.Collective("all-gather", 13, 13 * 128),
        hlo.Collective("collective-permute", 13, 13 * 16),
        hlo.Collective("all-reduce", 1, 24),
        hlo.Collective("DCN transfer", 1, 20),
    ]


@pytest.mark.parametrize("page", ["", "page 0, "], ids=["libtpu 0.0.42", "libtpu 0.0.53"])
def test_only_hbm_counts(page, tmp_path):
    assert reports.Buffers.read(tmp_path) is None
    (tmp_path / "m.after_optimizations-memory-usage-report.txt").write_text(USAGE)
    assignment = ASSIGNMENT.replace("preallocated", f"{page}preallocated")
    (tmp_path / "m.after_optimizations-buffer-assignment.txt").write_text(assignment)
    largest = ["f32[16,32]", "bf16[16,32]"]
    assert reports.Buffers.read(tmp_path) == reports.Buffers(5000, 3072, largest)


@pytest.mark.parametrize(
    ("message", "capacity"),
    [
        ("on HBM, the total memory required (35.03G) exceeds available HBM (31.25G).", 31.25 * GIB),
        ("in memory space hbm. Used 33.75G of 15.75G hbm.", 15.75 * GIB),
        ("in memory space vmem.\nhbm is not at fault", None),
    ],
)
def test_running_out_of_hbm_is_told_from_other_failures(message, capacity):
    message = f"RESOURCE_EXHAUSTED: Ran out of memory {message}"
    assert reports.is_out_of_hbm(message) == bool(capacity)
    assert reports.stated_capacity(message) == capacity


def test_a_kernels_metadata_hides_no_collective():
    metadata = '  %k = f32[] custom-call(), frontend_attributes={kernel_metadata={\n"a":"b"\n}}\n'
    assert hlo.collectives(PROGRAM.replace(" {\n", f" {{\n{metadata}")) == hlo.collectives(PROGRAM)
