"""`exact_first_steps` and `exact_last_steps`, with diffusers' real schedulers."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from sageattn256 import patch_diffusers, sageattn
from sageattn256.integrations.diffusers.patch import UNKNOWN_STEP
from sageattn256.router.steps import EARLY, LATE, Steps

X = torch.randn(1, 2, 20, 32, generator=torch.Generator().manual_seed(0))
QUANTIZED = sageattn(X, X, X)


class Denoiser(torch.nn.Module):
    def forward(self, sample, timestep=None):
        return F.scaled_dot_product_attention(sample, sample, sample)


class Pipeline(SimpleNamespace):
    def __call__(self, steps, skipped=0):
        """A letter for each forward pass: q if it was quantized, else e."""
        scheduler, letters = self.scheduler, ""
        scheduler.set_timesteps(steps)
        if skipped and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(skipped * scheduler.order)
        for t in scheduler.timesteps[skipped * scheduler.order :]:
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(X, t)
            letters += "q" if torch.equal(self.unet(X, t), QUANTIZED) else "e"
            scheduler.step(X, t, X)
        return letters


@pytest.mark.filterwarnings("ignore:__array")
@pytest.mark.parametrize(
    ("scheduler", "whole", "from_an_image"),
    [
        ("FlowMatchEulerDiscreteScheduler", "eeqqe", "eeqe"),
        ("EulerDiscreteScheduler", "eeqqe", "eeqe"),
        ("UniPCMultistepScheduler", "eeqqe", "eeqe"),
        ("DDIMScheduler", "eeqqe", "eeqe"),
        ("HeunDiscreteScheduler", "eeeeqqqqe", "eeeeqqe"),
    ],
)
def test_each_generation_has_its_exact_steps(scheduler, whole, from_an_image):
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.DDPMScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1) as patch:
        assert pipe(4) == "eeqe"
        assert patch.stats.exact == {EARLY: 2, LATE: 1}
        pipe.scheduler = getattr(diffusers, scheduler)()
        assert [pipe(5), pipe(6, skipped=2), pipe(5)] == [whole, from_an_image, whole]


def test_a_compiled_denoiser_needs_a_graph_for_each_kind_of_step_and_not_for_each_step():
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("eager")
    unet = torch.compile(Denoiser(), backend=compiler)
    pipe = Pipeline(unet=unet, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=2):
        assert [pipe(7), pipe(5)] == ["eeqqqee", "eeqee"]
    assert compiler.frame_count == 3


def test_a_step_that_cannot_be_told_stays_exact():
    pipe = SimpleNamespace(unet=Denoiser(), scheduler=diffusers.DDIMScheduler())
    with patch_diffusers(pipe, always=True, exact_last_steps=1) as patch:
        pipe.unet(X)
    assert patch.stats.exact == {UNKNOWN_STEP: 1}


@pytest.mark.parametrize(
    ("steps", "shown"),
    [(2, "exact_first_steps=2 needs a pipeline"), (-1, "got -1"), (0.2, "got 0.2")],
)
def test_steps_that_would_be_ignored_are_refused(steps, shown):
    model = Denoiser()
    with pytest.raises(ValueError, match=shown):
        patch_diffusers(model, exact_first_steps=steps)
    assert "forward" not in vars(model)


def test_the_first_fifth_of_the_steps_is_dense_by_default():
    dense = [sum(Steps().is_dense(i, total) for i in range(total)) for total in (4, 15, 50)]
    assert dense == [1, 3, 10]
