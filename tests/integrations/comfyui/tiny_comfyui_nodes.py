"""Custom nodes for the server tests. They run inside ComfyUI, not under pytest."""

import logging
import time
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import nodes
import torch
from comfy.ldm.modules import attention

TEXT, WIDTH = 16, 16  # the prompt's tokens, and their size
AUDIO = 10  # MiniMax-H3's audio tokens
_ROPE = [8, 12, 12]
_FLUX = {"vec_in_dim": WIDTH, "context_in_dim": WIDTH, "hidden_size": 64, "num_heads": 2}
_FLUX |= {"mlp_ratio": 1.0, "depth": 1, "depth_single_blocks": 2, "axes_dim": _ROPE, "theta": 256}
_FLUX |= {"in_channels": 16, "out_channels": 16, "qkv_bias": True, "guidance_embed": False}
_UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True}
_UNET |= {"context_dim": WIDTH, "legacy": False, "transformer_depth_middle": 1}
_QWEN = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
_QWEN |= {"axes_dims_rope": _ROPE}
_OMNIGEN = {"hidden_size": 64, "num_layers": 2, "num_refiner_layers": 1, "multiple_of": 16}
_OMNIGEN |= {"num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": _ROPE}

# ComfyUI's class of settings, the settings that make the model small, and the latent's shape.
FAMILIES = {
    "AuraFlow": (
        "AuraFlow",
        {"dim": 256, "global_conddim": 256, "n_heads": 1, "n_layers": 3, "n_double_layers": 1}
        | {"max_seq": 1024, "cond_seq_dim": WIDTH},
        (4, 16, 16),
    ),
    "Ideogram 4": (
        "Ideogram4",
        {"num_layers": 2, "num_attention_heads": 1, "intermediate_size": 32, "adaln_dim": 16}
        | {"llm_features_dim": WIDTH},
        (128, 8, 8),
    ),
    "Flux": ("FluxSchnell", _FLUX | {"patch_size": 2, "txt_ids_dims": []}, (16, 16, 16)),
    "Qwen-Image": (
        "QwenImage",
        _QWEN | {"joint_attention_dim": WIDTH},
        (16, 1, 16, 16),
    ),
    "Wan 14B": (
        "WAN21_T2V",
        {"dim": 64, "num_heads": 2, "num_layers": 2, "ffn_dim": 32, "text_dim": WIDTH},
        (16, 2, 16, 16),
    ),
    "SDXL": (
        "SDXL",
        _UNET
        | {"model_channels": 32, "channel_mult": [1, 1, 2], "num_res_blocks": [1, 1, 1]}
        | {"transformer_depth": [0, 1, 1], "transformer_depth_output": [0, 0, 1, 1, 1, 1]}
        | {"num_heads": 1, "num_head_channels": -1, "use_linear_in_transformer": True}
        | {"num_classes": "sequential", "adm_in_channels": WIDTH + 1536},
        (4, 16, 16),
    ),
    "SD 1.5": (
        "SD15",
        _UNET
        | {"model_channels": 160, "channel_mult": [1, 2], "num_res_blocks": [1, 1]}
        | {"transformer_depth": [1, 0], "transformer_depth_output": [1, 1, 0, 0], "num_heads": 4},
        (4, 8, 8),
    ),
    "Z-Image": (
        "ZImage",
        {"dim": 256, "n_heads": 8, "n_kv_heads": 8, "n_layers": 2, "in_channels": 16}
        | {"cap_feat_dim": WIDTH, "axes_dims": _ROPE, "qk_norm": True, "ffn_dim_multiplier": 1.0}
        | {"z_image_modulation": True, "pad_tokens_multiple": 32},
        (16, 16, 16),
    ),
    "HunyuanVideo": (
        "HunyuanVideo",
        _FLUX
        | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "meanflow_sum": False}
        | {"use_cond_type_embedding": False, "vision_in_dim": None},
        (16, 2, 16, 16),
    ),
    "LTX-Video": (
        "LTXV",
        {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
        | {"cross_attention_dim": 64, "caption_channels": WIDTH},
        (128, 2, 8, 8),
    ),
    "Krea 2": (
        "Krea2",
        {"features": 128, "heads": 4, "kvheads": 2, "layers": 2, "multiplier": 1}
        | {"txtdim": 64, "txtlayers": 2, "txtheads": 2, "txtkvheads": 2},
        (16, 1, 16, 16),
    ),
    "ERNIE-Image": (
        "ErnieImage",
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 32}
        | {"text_in_dim": WIDTH, "rope_axes_dim": _ROPE},
        (128, 8, 8),
    ),
    "MiniMax-H3": (
        "MiniMaxH3",
        {"hidden_size": 64, "num_layers": 2, "token_refiner_num_layers": 1, "text_dim": WIDTH}
        | {"num_attention_heads": 2, "ffn_hidden_size": 32, "time_embed_hidden_size": 32}
        | {"time_embed_dim": 32},
        (24, 2, 14, 18),
    ),
    "Boogu": (
        "Boogu",
        _OMNIGEN | {"num_double_stream_layers": 1, "instruction_feat_dim": WIDTH},
        (16, 16, 16),
    ),
    "OmniGen 2": ("Omnigen2", _OMNIGEN | {"text_feat_dim": WIDTH}, (16, 16, 16)),
    "JoyImage": (
        "JoyImage",
        {"hidden_size": 64, "num_attention_heads": 2, "text_dim": WIDTH, "num_layers": 2}
        | {"rope_dim_list": _ROPE},
        (16, 1, 16, 16),
    ),
    "Lens": (
        "Lens",
        _QWEN | {"enc_hidden_dim": WIDTH, "multi_layer_encoder_feature": False},
        (128, 8, 8),
    ),
    "Mage-Flow": ("MageFlow", _QWEN | {"joint_attention_dim": WIDTH}, (128, 8, 8)),
    "CogVideoX": (
        "CogVideoX_T2V",
        {"num_attention_heads": 2, "num_layers": 2, "text_embed_dim": WIDTH, "time_embed_dim": 32}
        | {"use_rotary_positional_embeddings": True},
        (16, 2, 16, 16),
    ),
}
_ONLY_IN_LATER_RELEASES = (
    "txt_ids_dims",
    "meanflow_sum",
    "use_cond_type_embedding",
    "vision_in_dim",
)


class TinyModel:
    """One of ComfyUI's own model classes, small and with random weights."""

    FUNCTION = "load"
    RETURN_TYPES = ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        known = [name for name, x in FAMILIES.items() if hasattr(comfy.supported_models, x[0])]
        # Equal inputs would share one cached model.
        return {"required": {"family": (known,), "copy": ("INT",)}}

    def load(self, family, copy, **changes):
        kind, settings, latent = FAMILIES[family]
        settings = settings | changes
        config = getattr(comfy.supported_models, kind)
        config = config(config.unet_config | settings)
        config.unet_config.update(settings)
        if not hasattr(comfy.supported_models, "HunyuanVideo15"):
            for name in _ONLY_IN_LATER_RELEASES:
                config.unet_config.pop(name, None)
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model({})
        torch.manual_seed(0)
        for weight in model.diffusion_model.parameters():
            if weight.ndim == 1:
                weight.data.normal_(0.5, 0.2)
            else:
                weight.data.normal_(std=weight[0].numel() ** -0.5)
        if family == "MiniMax-H3":
            model.diffusion_model.rope.inv_freq.uniform_()
        texts = torch.randn(2, 1, TEXT, 128 if family == "Krea 2" else WIDTH)
        padded = {"attention_mask": (torch.arange(TEXT)[None] < 12).long()}
        whole = {"attention_mask": torch.ones(1, TEXT).long()}
        extras = {"LTX-Video": padded, "Boogu": whole, "OmniGen 2": whole}.get(family, {})
        prompts = ([[text, {"pooled_output": text[:, 0], **extras}]] for text in texts)
        cpu = torch.device("cpu")
        patcher = comfy.model_patcher.ModelPatcher(model, cpu, cpu)
        samples = torch.zeros(1, *latent)
        if family == "MiniMax-H3":
            samples = comfy.nested_tensor.NestedTensor((samples, torch.zeros(1, 32, 2, AUDIO // 2)))
        return patcher, *prompts, {"samples": samples}


class FirstLatent:
    """The video of a video with audio, since only a plain latent can be saved."""

    FUNCTION = "pick"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def pick(self, samples):
        latent = samples["samples"]
        return ({"samples": latent.unbind()[0] if latent.is_nested else latent},)


class _Codec:
    """A text encoder and a VAE."""

    def tokenize(self, text):
        return text

    def encode_from_tokens_scheduled(self, tokens):
        return [[torch.randn(1, TEXT, WIDTH), {}]]

    def decode(self, latent):
        return latent[:, :3].movedim(1, -1).sigmoid()


def _load_without_files():
    """Has ComfyUI's loaders give small models, so that saved workflows run as they are."""
    loaders = {
        "CheckpointLoaderSimple": lambda: (_model("AuraFlow", n_layers=13), _Codec(), _Codec()),
        "UNETLoader": lambda: (_model("Wan 14B"),),
        "CLIPLoader": lambda: (_Codec(),),
        "VAELoader": lambda: (_Codec(),),
    }
    for name, load in loaders.items():
        loader = nodes.NODE_CLASS_MAPPINGS[name]
        setattr(loader, loader.FUNCTION, lambda self, load=load, **inputs: load())


def _model(family, **changes):
    return TinyModel().load(family, 0, **changes)[0]


class _Patch:
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}


class HalveValues(_Patch):
    """An attention override of the kind that changes the inputs and passes them on."""

    def patch(self, model):
        def override(func, q, k, v, *args, **kwargs):
            return func(q, k, v / 2, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class StallLongRuns(_Patch):
    """A sampling of over 10 steps waits after its first pass, until it is cancelled."""

    def patch(self, model):
        def stall(apply_model, args):
            out = apply_model(args["input"], args["timestep"], **args["c"])
            if len(args["c"]["transformer_options"]["sample_sigmas"]) > 11:
                logging.info("Waiting to be cancelled")
                while True:
                    comfy.model_management.throw_exception_if_processing_interrupted()
                    time.sleep(0.05)
            return out

        model = model.clone()
        model.set_model_unet_function_wrapper(stall)
        return (model,)


class _Adapter(torch.nn.Module):
    def forward(self, x, options):
        return attention.optimized_attention(x, x, x, 1, transformer_options=options)


class AddCalls(_Patch):
    """Runs AuraFlow's first block twice, and attention of its own, to no effect on the result."""

    def patch(self, model):
        def block(args, extra):
            _Adapter()(args["img"], args["transformer_options"])
            extra["original_block"](args)
            return extra["original_block"](args)

        model = model.clone()
        model.set_model_patch_replace(block, "dit", "double_block", 0)
        return (model,)


class FindText(_Patch):
    """Logs which tokens of the first joint attention change with the prompt."""

    def patch(self, model):
        def values(apply_model, args, prompt):
            sdpa = mock.Mock(wraps=comfy.ops.scaled_dot_product_attention)
            with mock.patch.object(comfy.ops, "scaled_dot_product_attention", sdpa):
                inputs = args["c"] | {"c_crossattn": prompt}
                out = apply_model(args["input"], args["timestep"], **inputs)
            seen = (call.args[2][0].transpose(0, 1).flatten(1) for call in sdpa.call_args_list)
            return out, max(seen, key=len)

        def twice(apply_model, args):
            prompt = args["c"]["c_crossattn"]
            (out, a), (_, b) = (values(apply_model, args, x) for x in (prompt, prompt.flip(1)))
            text = ((a - b).abs().amax(1) > 1e-3).nonzero()
            logging.info("The prompt is in tokens %d to %d of %d", text[0], text[-1], len(a))
            return out

        model = model.clone()
        model.set_model_unet_function_wrapper(twice)
        return (model,)


_load_without_files()
NODE_CLASS_MAPPINGS = {x.__name__: x for x in (TinyModel, FirstLatent, *_Patch.__subclasses__())}
