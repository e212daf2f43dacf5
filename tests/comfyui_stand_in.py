"""What the adapter uses of ComfyUI, and the order in which ComfyUI calls back."""

import copy
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch

SLOT = "optimized_attention_override"
# What ComfyUI's default attention function returns here, and what its way to torch's does.
OWN, TORCH = torch.zeros(()), torch.ones(())
PROMPT = torch.zeros(1, 24, 8)


def reading_the_slot(func):
    def wrapper(*args, **kwargs):
        override = (kwargs.get("transformer_options") or {}).get(SLOT)
        if override is None or kwargs.get("_inside_attn_wrapper"):
            return func(*args, **kwargs)
        return override(func, *args, **kwargs, _inside_attn_wrapper=True)

    return wrapper


def attention_own(*args, **kwargs):
    attention_module.own_calls.append((args, kwargs))
    return OWN


attention_module = ModuleType("comfy.ldm.modules.attention")
attention_module.optimized_attention = reading_the_slot(attention_own)
attention_module.attention_pytorch = reading_the_slot(lambda *args, **kwargs: TORCH)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, attention_module.__name__, attention_module)
    attention_module.own_calls = []


class Block(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return attention_module.optimized_attention(*args, **kwargs)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(12))
        self.refiner = torch.nn.ModuleList([Block()])

    def forward(self, body, options):
        """`body` is given an attention function, which goes through one block after another."""
        blocks = iter(self.blocks)

        def attend(*args, block=None, **kwargs):
            block = next(blocks) if block is None else block
            return block(*args, **{"transformer_options": options} | kwargs)

        return body(attend)


class BaseModel:
    def __init__(self):
        self.diffusion_model, self.current_patcher = Net(), None

    def apply_model(self, body, transformer_options, c_crossattn=None):
        return self.diffusion_model(body, transformer_options)


class Model:
    """A ModelPatcher."""

    def __init__(self, model=None):
        self.model = model or BaseModel()
        self.model_options = {"transformer_options": {}}
        self.callbacks = {"on_pre_run": [], "on_cleanup": []}

    def clone(self):
        clone = Model(self.model)
        clone.model_options = copy.deepcopy(self.model_options)
        clone.callbacks = {kind: list(callbacks) for kind, callbacks in self.callbacks.items()}
        return clone

    def get_model_object(self, name):
        return getattr(self.model, name)

    def add_callback_with_key(self, kind, key, callback):
        self.callbacks[kind].append(callback)

    def get_callbacks(self, kind, key):
        return self.callbacks[kind]

    @contextmanager
    def running(self):
        self.model.current_patcher = self
        for callback in self.callbacks["on_pre_run"]:
            callback(self)
        try:
            yield
        finally:
            self.model.current_patcher = None
            for callback in self.callbacks["on_cleanup"]:
                callback(self)

    def apply(self, body, **options):
        options = self.model_options["transformer_options"] | options
        return self.model.apply_model(body, transformer_options=options, c_crossattn=PROMPT)

    def forward(self, body, **options):
        with self.running():
            return self.apply(body, **options)

    def sample(self, *bodies):
        """A step for each body."""
        schedule = torch.linspace(1, 0, len(bodies) + 1)
        with self.running():
            steps = zip(bodies, schedule, strict=False)
            return [self.apply(body, sample_sigmas=schedule, sigmas=x) for body, x in steps]

    def guide(self, negative, body):
        """A step of DualModelGuider, which runs both models with the first one's options."""
        options = self.model_options["transformer_options"]
        with negative.running(), self.running():
            return [
                x.model.apply_model(body, transformer_options=options) for x in (self, negative)
            ]
