"""MiniMax-H3, LTX-2, Qwen-Image 2.1 and Ideogram 4.6, compiled and in their own pipelines."""

from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import before_denoise, denoise
from more_models import IMAGE, NEWEST, SIDE, TEXT, any_model, minimax_h3_inputs
from tiny_models import step

from sageattn256 import patch_diffusers
from sageattn256.core.accuracy import relative_error
from sageattn256.ops import forward
from sageattn256.router import tables

STEPS = 5
KEYFRAME, AUDIO = 4, 6  # of MiniMax-H3's tokens


@pytest.fixture
def calls(monkeypatch):
    """The operator's calls. Even a tiny model's cached prefix counts as one."""
    monkeypatch.setattr(tables, "CACHED_PREFIX", tables.Least(8, 20))
    monkeypatch.setattr(forward, "run", spy := mock.Mock(wraps=forward.run))
    return lambda: [each.args[0] for each in spy.call_args_list]


def minimax_h3(model, inputs):
    """From a first frame, whose noise level is not the video's."""
    blocks = {
        "timesteps": before_denoise.MiniMaxH3SetTimestepsStep(),
        "denoise": denoise.MiniMaxH3DenoiseStep(),
    }
    pipe = SequentialPipelineBlocks.from_blocks_dict(blocks).init_pipeline()
    video, audio = (diffusers.MiniMaxH3Scheduler(shift) for shift in (12, 3))
    pipe.update_components(transformer=model, scheduler=video, audio_scheduler=audio)
    tags = {"audio_channels": 2, "audio_tag": 2, "video_tag": 0, "keyframe_anchors": ("first",)}
    layout = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(TEXT), IMAGE // KEYFRAME, 4, 4, AUDIO // 2, (1, 2, 2), **tags
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    fields = dict(zip(names, layout, strict=False))
    return (
        pipe,
        lambda: pipe(
            latents=inputs["hidden_states"][0].clone(),
            audio_latents=inputs["audio_hidden_states"][0, :AUDIO].clone(),
            prompt_embeds=inputs["encoder_hidden_states"],
            num_inference_steps=STEPS + 1,  # it counts the last noise level too
            num_condition_video_rows=KEYFRAME,
            denoiser_input_fields=fields,
            **{name: fields[name] for name in names[2:]},
            output="latents",
        ),
    )


def ltx_2(model, inputs):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.LTX2Pipeline(scheduler, *5 * [None], model, None)
    text, mask = inputs["encoder_hidden_states"], inputs["encoder_attention_mask"].long()
    pipe.connectors = torch.nn.Linear(1, 1)
    pipe.connectors.device = model.device
    pipe.connectors.forward = lambda *_, **__: (text, text, mask)
    statistics = {"latents_mean": torch.zeros(4), "latents_std": torch.ones(4)}
    config = SimpleNamespace(scaling_factor=1, mel_bins=4, latent_channels=4)
    pipe.vae = pipe.audio_vae = SimpleNamespace(**statistics, config=config)
    unguided = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1}
    unguided |= {f"audio_{name}": scale for name, scale in unguided.items()}
    prompt = {"prompt_embeds": text, "prompt_attention_mask": mask, "num_frames": 1}
    return pipe, lambda: pipe(**prompt, **unguided, **sizes(32)).frames


def qwen_image_21(model, inputs):
    class Processor:
        apply_chat_template = tokenizer = mock.MagicMock()

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.QwenImage21Pipeline(scheduler, None, None, Processor(), model)
    text, mask = inputs["encoder_hidden_states"], inputs["encoder_hidden_states_mask"]
    return pipe, lambda: pipe(prompt_embeds=text, prompt_embeds_mask=mask, **sizes(16)).images


def ideogram_46(model, inputs):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.Ideogram46Pipeline(scheduler, None, None, None, model, min_image_side=64)
    references = inputs["reference_hidden_states"]
    ids = pipe._prepare_ids([TEXT], [[(2, 2)]], SIDE, SIDE, references.shape[1], "cpu")
    encoded = inputs["encoder_hidden_states"], references, *ids, references.shape[1]
    pipe.encode_prompt = lambda **_: encoded
    return pipe, lambda: pipe("a prompt", **sizes(16)).images


def sizes(pixels_a_token):
    side = SIDE * pixels_a_token
    seeded = {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    return {"height": side, "width": side, "num_inference_steps": STEPS, **seeded}


# Each pipeline, and the dense tokens that come before its image's or video's.
PIPELINES = {
    "MiniMax-H3": (minimax_h3, TEXT + KEYFRAME + AUDIO),
    "LTX-2": (ltx_2, 0),
    "Qwen-Image 2.1": (qwen_image_21, TEXT),
    "Ideogram 4.6": (ideogram_46, TEXT + 4),
}


def pipeline(name):
    model, inputs, _ = any_model(name)
    pipe, generate = PIPELINES[name][0](model, inputs)
    pipe.set_progress_bar_config(disable=True)
    return pipe, generate


@pytest.mark.parametrize("name", NEWEST)
def test_a_generation_stays_close(name):
    pipe, generate = pipeline(name)
    exact = generate()
    with patch_diffusers(pipe, always=True, strict=True) as patch:
        assert 0 < relative_error(generate(), exact) < 0.01
    assert patch.stats.quantized >= STEPS and not patch.stats.exact
    assert torch.equal(generate(), exact)


@pytest.mark.parametrize("name", NEWEST)
def test_exact_dense_and_budgeted_steps_follow_the_scheduler(calls, name):
    pipe, generate = pipeline(name)
    steps = {"exact_first_steps": 1, "dense_first_steps": 2, "exact_last_steps": 1}
    with patch_diffusers(pipe, always=True, max_error=0.05, **steps) as patch:
        for _ in range(2):
            generate()
    dense_tokens = PIPELINES[name][1]
    main = [x for x in calls() if x.k.shape[2] == dense_tokens + IMAGE and x.q.shape[2] >= IMAGE]
    budgeted = 2 * [(0.05, dense_tokens)]
    assert [(x.max_error, x.dense_stop) for x in main] == 2 * [(None, 0), *budgeted]
    assert set(patch.stats.exact) == {"early step", "late step"}
    assert 4 in [found.calls for found in patch.stats.findings().values()]


@pytest.mark.parametrize("options", [{}, {"max_error": 0.05}], ids=["dense", "budgeted"])
@pytest.mark.parametrize("name", NEWEST)
def test_compiled_blocks_make_the_eager_calls(calls, name, options):
    torch.compiler.reset()
    pipe, generate = pipeline(name)
    with patch_diffusers(pipe, always=True, **options):
        expected, eager = generate(), len(calls())
        pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="eager")
        assert torch.equal(generate(), expected)
    asked = [(call.max_error, call.dense_start, call.dense_stop) for call in calls()]
    assert asked[:eager] == asked[eager:]


def test_minimax_h3s_audio_keeps_its_dense_error_under_a_density():
    model, _, _ = any_model("MiniMax-H3")
    inputs = minimax_h3_inputs(text=100, references=150, audio=120, video=1200)
    inputs["timestep"] = torch.ones(1)
    attention = model.transformer_blocks[0].attn
    outputs = []
    attention.register_forward_hook(lambda *hook: outputs.append(hook[2][:, :-1200]))
    step(model, inputs)
    for options in ({}, {"density": 0.1}, {"density": 0.1, "dense_tokens": slice(100)}):
        with patch_diffusers(model, always=True, **options):
            step(model, inputs)
    dense, kept, text_alone = (relative_error(out, outputs[0]) for out in outputs[1:])
    assert kept < 1.5 * dense < text_alone / 3


def test_minimax_h3s_layout_follows_each_generation(calls):
    model, inputs, _ = any_model("MiniMax-H3")
    with patch_diffusers(model, always=True, density=0.2):
        for references in (0, 9):
            step(model, inputs | minimax_h3_inputs(references=references))
    assert [call.dense_stop for call in calls() if call.density] == [14, 23]
