import json
import re

import pytest

from attnbench.devices.cpu import CpuDevice
from attnbench.measure.peaks import kept_peaks, library_peaks


def test_machine_keeps_what_it_prints(command, monkeypatch, tmp_path):
    from attnbench.kernels.cpu import peak

    monkeypatch.setenv("ATTNBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(peak, "peak_gflops", lambda dtype, threads: 100 * threads)
    monkeypatch.setattr(peak, "bandwidth_gbps", lambda threads: 7)
    assert re.search(r"cpu, 1 thread +100 .* 7.00", command("machine", "--threads", 1)[1])
    printed = json.loads(command("machine", "--threads", 3, "--format", "json")[1])
    assert printed["peaks"][0]["gflops"]["fp32"] == 300
    assert [peaks.threads for peaks in kept_peaks() if peaks.threads] == [1, 3]


def test_an_array_librarys_peaks_count_flops_and_both_directions_of_a_copy():
    class Millisecond(CpuDevice):
        def stopwatch(self, prepared, cache):
            return super().stopwatch(prepared, cache)._replace(sample=lambda: 1.0)

    peaks = library_peaks(Millisecond(), side=100, copied_bytes=10**6)
    assert (peaks.gflops["fp16"], peaks.gbps) == pytest.approx((2, 2))
