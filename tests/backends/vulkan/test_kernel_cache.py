"""The cache of kernels on disk: it gives what the compiler would, and nothing depends on its being there."""

import os
from dataclasses import replace

import numpy as np
import pytest

import tinynet as tn
from benchmarks.calibration.programs import training_program
from benchmarks.workloads import SEQUENCES, WORKLOADS
from tests.backends.vulkan.plans import H200
from tinynet.backends.vulkan.compiler.dispatch_graph import DispatchGraph
from tinynet.backends.vulkan.compiler.kernel_cache import CACHE_VARIABLE, Scratch
from tinynet.backends.vulkan.machine import PlanOptions


def compiled(program, cache, batch=4, machine=H200, mixed=False):
    return DispatchGraph(program, batch, machine, PlanOptions(), mixed=mixed, cache=cache)


def outline(graph):
    """Its shaders, and which of their buffers are the same."""
    keys = {x: number for number, x in enumerate([*graph.inputs, *graph.outputs, *graph.program.variables])}
    bindings = [[(keys.setdefault(key, len(keys)), *rest) for key, *rest in k.bindings] for k in graph.kernels]
    return str(graph), [kernel.spirv for kernel in graph.kernels], bindings


@pytest.mark.parametrize("name", ["generator", "char-gru"])
def test_another_model_of_the_same_shape_gets_the_same_kernels(name, tmp_path):
    workload = (WORKLOADS | SEQUENCES)[name]
    written, loaded = (compiled(training_program(workload), tmp_path, workload.batch) for _ in range(2))
    assert any(isinstance(key, Scratch) for key in loaded.live_ranges)
    assert outline(loaded) == outline(written)


def test_whatever_changes_a_shader_changes_the_entry(tmp_path):
    def program(size=8, factor=2.0, exponent=3.0, function=tn.ops.tanh, swap=False):
        x, y = tn.Input(size), tn.Input(size)
        return tn.Program((y, x) if swap else (x, y), (function(x * factor) ** exponent - y,))

    changes = [{}, {"size": 9}, {"factor": 3.0}, {"exponent": 2.5}, {"function": tn.ops.exp}, {"swap": True}]
    settings = [{"batch": 5}, {"machine": replace(H200, page_words=16)}]
    for change, setting in [*((each, {}) for each in changes), *(({}, each) for each in settings)]:
        cached, fresh = (compiled(program(**change), cache, **setting) for cache in (tmp_path, None))
        assert outline(cached) == outline(fresh)
    assert len(list(tmp_path.iterdir())) == len(changes) + len(settings)


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    old, foreign = tmp_path / f"{'0' * 64}.zip", tmp_path / "notes.zip"
    for path in (old, foreign):
        path.touch()
        os.truncate(path, 2**26)
        os.utime(path, (0, 0))
    compiled(tn.Program((x := tn.Input(3),), (x + 1,)), tmp_path)
    assert (old.exists(), foreign.exists(), len(list(tmp_path.iterdir()))) == (False, True, 2)


def test_training_repeats_with_an_entry_a_damaged_one_or_no_folder(gpu, tmp_path, monkeypatch):
    x = np.random.default_rng(0).random((8, 5), np.float32)

    def trained(folder):
        monkeypatch.setenv(CACHE_VARIABLE, str(folder))
        net = tn.Sequential([tn.Dense(5, activation="tanh")], 5, backend=gpu, seed=0)
        net.fit(x, x, loss="mse", batch_size=4, progress=False)
        return net.layers[0].weight.tolist()

    expected = trained("")
    assert trained(tmp_path) == trained(tmp_path) == expected
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:3000] + bytes(50) + whole[3050:]):
        entry.write_bytes(damaged)
        assert trained(tmp_path) == expected
        assert entry.read_bytes() != damaged
    assert trained(entry / "in a file") == expected
