"""Custom nodes for the server test. They run inside ComfyUI, not under pytest."""

import comfy.model_detection
import comfy.model_patcher
import comfy.samplers
import comfy.utils
import folder_paths
import torch


class TinyAuraFlow:
    """Loads diffusers weights. ComfyUI's own loader assumes AuraFlow's full width."""

    FUNCTION = "load"
    RETURN_TYPES = ("MODEL", "CONDITIONING", "CONDITIONING")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"copy": ("INT",)}}  # equal inputs would share one cached model

    def load(self, copy):
        path = folder_paths.get_full_path_or_raise("diffusion_models", "tiny.safetensors")
        weights = comfy.model_detection.convert_diffusers_mmdit(comfy.utils.load_torch_file(path))
        config = comfy.model_detection.model_config_from_unet(weights, "")
        config.unet_config.update(dim=256, global_conddim=256, n_heads=1)
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model(weights)
        model.diffusion_model.load_state_dict(weights)
        cpu = torch.device("cpu")
        texts = torch.randn(2, 1, 16, 2048, generator=torch.Generator().manual_seed(0))
        return comfy.model_patcher.ModelPatcher(model, cpu, cpu), *([[x, {}]] for x in texts)


class HalveValues:
    """An attention override of the kind that changes the inputs and passes them on."""

    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def override(func, q, k, v, *args, **kwargs):
            return func(q, k, v / 2, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class SecondModel:
    """Runs another model with this one's options, as later releases' DualModelGuider does."""

    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "second": ("MODEL",)}}

    def patch(self, model, second):
        def both(args):
            second.pre_run()
            rest = args["input"], args["sigma"], args["model_options"]
            return [
                comfy.samplers.calc_cond_batch(running, args["conds"][:1], *rest)[0]
                for running in (args["model"], second.model)
            ]

        model = model.clone()
        model.model_options["sampler_calc_cond_batch_function"] = both
        return (model,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TinyAuraFlow, HalveValues, SecondModel)}
