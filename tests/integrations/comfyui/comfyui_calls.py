"""Patched models and attention calls, for the tests against the stand-in."""

import torch
from comfyui_stand_in import SLOT, Model

from sageattn256.integrations.comfyui import patch_comfyui


def patched(model=None, **options):
    reports, texts = [], []
    options = {"always": True, "on_sampled": reports.append, "on_report": texts.append} | options
    model = patch_comfyui(model or Model(), **options)
    model.reports, model.texts = reports, texts
    return model


def hnd(heads=2, kv_heads=None, head_dim=32):
    shapes = [(2, heads, 9, head_dim)] + 2 * [(2, kv_heads or heads, 13, head_dim)]
    return [torch.randn(shape) for shape in shapes]


def merged(x):
    return x.transpose(1, 2).flatten(2)


def calls(*qkvs, **options):
    return lambda attend: [attend(*x, x[0].size(1), skip_reshape=True, **options) for x in qkvs]


def with_earlier(override):
    model = Model()
    model.model_options["transformer_options"][SLOT] = override
    return model
