"""The patch in diffusers' real pipelines, beside their other features."""

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig
from tiny_models import CALLS, step, tiny

from sageattn256 import patch_diffusers
from sageattn256.core.accuracy import relative_error

STEPS = 2


def small_vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()


@pytest.fixture
def auraflow():
    pipe = diffusers.AuraFlowPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=small_vae(),
        transformer=tiny("AuraFlow")[0],
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe):
    """Through the VAE too, which has attention of its own."""
    prompt, negative = torch.randn(2, 1, 8, 16, generator=torch.Generator().manual_seed(1))
    return pipe(
        prompt_embeds=prompt,
        prompt_attention_mask=torch.ones(1, 8),
        negative_prompt_embeds=negative,
        negative_prompt_attention_mask=torch.ones(1, 8),
        height=16,
        width=16,
        num_inference_steps=STEPS,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images


def test_auraflows_pipeline(auraflow):
    exact = generate(auraflow)
    with patch_diffusers(auraflow, always=True, strict=True) as patch:
        image = generate(auraflow)
    assert (patch.stats.quantized, patch.stats.exact) == (STEPS * CALLS["AuraFlow"], {})
    assert 0 < relative_error(image, exact) < 0.01
    assert torch.equal(generate(auraflow), exact)
    assert " ".join(str(patch.stats).splitlines()[-1].split()) == (
        "transformer.single_transformer_blocks.{0-1}.attn 4 (2, 1, 80, 256) x 80"
        " reference int8/int8/fp32"
    )


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    # What enable_sequential_cpu_offload calls. That method itself fails with the CPU as its device.
    "sequential": lambda pipe: [cpu_offload(part, "cpu") for part in (pipe.vae, pipe.transformer)],
    "group": lambda pipe: apply_group_offloading(pipe.transformer, "cpu", num_blocks_per_group=1),
}


@pytest.mark.parametrize("first", ["patch", "offload"])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(auraflow, offload, first):
    exact = generate(auraflow)
    if first == "offload":
        OFFLOADS[offload](auraflow)
    with patch_diffusers(auraflow, always=True) as patch:
        if first == "patch":
            OFFLOADS[offload](auraflow)
        # Model offload takes its hooks off and puts them on again after each generation.
        images = [generate(auraflow) for _ in range(2)]
    assert patch.stats.quantized == 2 * STEPS * CALLS["AuraFlow"]
    assert torch.equal(*images)
    assert 0 < relative_error(images[0], exact) < 0.01
    assert torch.equal(generate(auraflow), exact)
    assert hasattr(auraflow.transformer, "_hf_hook" if offload != "group" else "_diffusers_hook")


def test_layers_keep_their_names_when_earlier_hooks_are_taken_off(auraflow):
    OFFLOADS["sequential"](auraflow)
    layer = auraflow.transformer.joint_transformer_blocks[0].attn
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(layer)
    registry.register_hook(diffusers.hooks.ModelHook(), "earlier")
    with patch_diffusers(auraflow, always=True) as patch:
        registry.remove_hook("earlier")
        remove_hook_from_module(auraflow.transformer, recurse=True)
        generate(auraflow)
    assert "transformer.joint_transformer_blocks.0.attn" in str(patch.stats)


def test_a_lora_loaded_and_fused_after_patching(auraflow):
    plain = generate(auraflow)
    with patch_diffusers(auraflow, always=True, strict=True) as patch:
        lora = LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
        auraflow.transformer.add_adapter(lora)
        adapted = generate(auraflow)
        auraflow.fuse_lora()
        fused = generate(auraflow)
    assert patch.stats.quantized == 2 * STEPS * CALLS["AuraFlow"]
    exact = generate(auraflow)
    for image in (adapted, fused):
        assert relative_error(image, exact) < relative_error(plain, exact) / 10


def test_from_pipe_shares_the_denoiser_and_so_the_patch(auraflow):
    with patch_diffusers(auraflow, always=True) as patch:
        second = diffusers.AuraFlowPipeline.from_pipe(auraflow)
        assert torch.equal(generate(second), generate(auraflow))
    assert patch.stats.quantized == 2 * STEPS * CALLS["AuraFlow"]


def test_a_controlnet_is_a_denoiser():
    unet, inputs = tiny("SD 1.5")
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8,))
    parts = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipe = diffusers.StableDiffusionControlNetPipeline(
        vae=small_vae(),
        unet=unet,
        controlnet=controlnet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **parts,
    )
    with patch_diffusers(pipe, always=True) as patch:
        step(controlnet, inputs | {"controlnet_cond": torch.rand(2, 3, 8, 8)})
    assert patch.stats.quantized == 4
    assert "controlnet.mid_block.attentions.0.transformer_blocks.0.attn1" in str(patch.stats)


def test_both_of_ideograms_denoisers(monkeypatch):
    (conditional, inputs), (unconditional, _) = (tiny("Ideogram 4", side=4) for _ in range(2))
    pipe = diffusers.Ideogram4Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, conditional, unconditional
    )
    encoded = ("encoder_hidden_states", "position_ids", "segment_ids", "indicator")
    monkeypatch.setattr(pipe, "encode_prompt", lambda *_, **__: [inputs[name] for name in encoded])

    def latents():
        return pipe(
            "a prompt",
            height=64,
            width=64,
            num_inference_steps=STEPS,
            guidance_schedule=[3.0] * STEPS,
            max_sequence_length=16,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).images

    exact = latents()
    with patch_diffusers(pipe, always=True, strict=True) as patch:
        assert 0 < relative_error(latents(), exact) < 0.01
    assert patch.stats.quantized == 2 * STEPS * CALLS["Ideogram 4"]
    assert "unconditional_transformer.layers.{0-1}.attention" in str(patch.stats)


def test_a_modular_pipeline():
    from diffusers.modular_pipelines import SequentialPipelineBlocks
    from diffusers.modular_pipelines.flux.denoise import FluxDenoiseStep

    model, inputs = tiny("Flux")
    pipe = SequentialPipelineBlocks.from_blocks_dict({"denoise": FluxDenoiseStep()}).init_pipeline()
    with pytest.raises(TypeError, match="loaded"):
        patch_diffusers(pipe)
    pipe.update_components(transformer=model, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())

    def latents():
        pipe.scheduler.set_timesteps(STEPS)
        return pipe(
            latents=inputs["hidden_states"],
            prompt_embeds=inputs["encoder_hidden_states"],
            pooled_prompt_embeds=inputs["pooled_projections"],
            img_ids=inputs["img_ids"],
            txt_ids=inputs["txt_ids"],
            timesteps=pipe.scheduler.timesteps,
            num_inference_steps=STEPS,
            output="latents",
        )

    exact = latents()
    with patch_diffusers(pipe, always=True, strict=True) as patch:
        assert 0 < relative_error(latents(), exact) < 0.01
    assert patch.stats.quantized == STEPS * CALLS["Flux"]
    with patch_diffusers(pipe, always=True, exact_last_steps=1) as patch:
        latents()
    assert (patch.stats.quantized, patch.stats.exact) == (3, {"late step": 3})
