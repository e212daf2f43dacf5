"""What the adapter uses of ComfyUI, and the order in which ComfyUI calls back.

The dispatcher, the containers and the memory compiler are those of releases after 0.30, as
ComfyUI's pull requests and models show them. Nothing here comes from the package.
"""

import copy
import functools
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch

SLOT = "optimized_attention_override"
# What ComfyUI's default attention function returns here, and what its way to torch's does.
OWN, TORCH = torch.zeros(()), torch.ones(())
PROMPT = torch.zeros(1, 24, 8)


class Container:
    """Has a tensor until it is taken."""

    def __init__(self, tensor):
        self._held = [tensor]

    def peek(self):
        return self._held[0]

    def take(self):
        return self._held.pop()


class Preference:
    """What a checkpoint says of one layer's attention."""

    def __init__(self, function=None, config=None):
        self.function, self.config = function, config


def dispatching(func):
    """Tries the override, the preference, the function for containers, and then `func`."""

    @functools.wraps(func)
    def wrapper(*args, **kwargs):
        preferred_attention = kwargs.pop("preferred_attention", None)
        outermost, kwargs["_inside_attn_wrapper"] = "_inside_attn_wrapper" not in kwargs, True
        override = (kwargs.get("transformer_options") or {}).get(SLOT) if outermost else None
        if outermost and not override and preferred_attention and preferred_attention.function:
            return preferred_attention.function(*args, **kwargs)
        if isinstance(args[0], Container):
            if unopened := getattr(override or wrapper, "container_function", None):
                return unopened(*args, **kwargs)
            args = *(x.take() for x in args[:3]), *args[3:]
        return override(func, *args, **kwargs) if override else func(*args, **kwargs)

    wrapper.container_function = None
    return wrapper


def attention_own(*args, **kwargs):
    attention_module.own_calls.append((args, kwargs))
    return OWN


@contextmanager
def pause_malloc_graph(sync=False):
    """A flag and not a count, so the end of an inner pause ends the outer one too."""
    memory_compiler.recording = False
    try:
        yield
    finally:
        memory_compiler.recording = True


attention_module = ModuleType("comfy.ldm.modules.attention")
attention_module.optimized_attention = dispatching(attention_own)
attention_module.attention_pytorch = dispatching(lambda *args, **kwargs: TORCH)
memory_compiler = ModuleType("comfy.model_prefetch")
memory_compiler.pause_malloc_graph = pause_malloc_graph


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    for module in (attention_module, memory_compiler):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    attention_module.own_calls, memory_compiler.recording = [], True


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
