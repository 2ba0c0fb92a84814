"""`torch.compile(backend="vkrun")` against PyTorch itself."""

import copy

import pytest
import torch

import vkrun
from tests.docs import pages
from tools import torch_sweep

SAMPLE = """clamp relu6 pixel_order promoted_pixels indices_of_nan shifting_pad floor_divide_i64
    index_put nucleus_filter f8_weights"""


@pytest.fixture(autouse=True)
def fresh(mlir_tools, driver):
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("name", SAMPLE.split())
def test_a_sample_of_the_sweep(name):
    assert torch_sweep.compiled(torch_sweep.case_named(name)) == torch_sweep.RIGHT


@pytest.mark.parametrize("name", ["index_put_mask", "kthvalue"])
def test_a_sample_as_torch_mlir_exports_it(name):
    assert torch_sweep.exported(torch_sweep.case_named(name)) == torch_sweep.RIGHT


def test_training_follows_pytorch():
    eager = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    ours, tokens, labels = copy.deepcopy(eager), torch.randint(9, (20,)), torch.randint(3, (20,))
    for model in eager, torch.compile(ours, backend="vkrun", fullgraph=True):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens), labels).backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_new_shapes_strides_and_updates_in_place():
    def step(x, total):
        total += x.sum()
        return x.T * x.shape[0], x.shape[0]

    function, total = torch.compile(step, backend="vkrun", dynamic=True), torch.zeros(())
    for x in torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3):
        (found, count), (expected, _) = function(x, total), step(x, torch.zeros(()))
        assert torch.equal(found, expected) and (found.stride(), count) == (
            expected.stride(),
            len(x),
        )
    assert total == 15 + 66


def test_random_numbers_follow_the_seed():
    function = torch.compile(torch.rand_like, backend="vkrun", options={"fast_math": True})
    draws = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        draws.append(function(torch.zeros(10_000)))
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])
    assert draws[0].min() >= 0 and draws[0].max() <= 1 and abs(draws[0].mean() - 0.5) < 0.02


def test_an_op_that_torch_mlir_lacks_is_named():
    with pytest.raises(vkrun.InputError, match=r"cannot lower torch\.aten\.\w*cholesky"):
        torch.compile(torch.linalg.cholesky_ex, backend="vkrun")(torch.eye(2))


def test_the_gradient_of_a_grouped_convolution_is_refused_by_name():
    y = torch.compile(torch.nn.Conv2d(4, 4, 3, groups=2), backend="vkrun")(torch.ones(1, 4, 5, 5))
    with pytest.raises(vkrun.InputError, match="convolution_backward with groups"):
        y.sum().backward()


def test_the_examples_of_the_docs(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for block in pages.blocks("python", pages.EXPORTERS):
            exec(block, {})
    for block in pages.blocks("console", pages.EXPORTERS):
        pages.run_session(block, tmp_path)


def test_the_tutorial_in_an_empty_folder(tmp_path):
    pages.follow_tutorial(pages.MODEL_TUTORIAL, tmp_path)
