import pytest
import torch
import transformers

from sageattn256 import UnsupportedError, register_transformers
from sageattn256.core.accuracy import relative_error

SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
GEMMA = {**SIZES, **HEADS, "head_dim": 256, "sliding_window": 40, "initializer_range": 0.1}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}


def gemma():
    return transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**GEMMA, **WINDOWS))


def softcapped_gemma():
    config = transformers.Gemma2Config(**GEMMA, attn_logit_softcapping=0.5)
    return transformers.Gemma2ForCausalLM(config)


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=64, d_ff=64, num_layers=2, num_heads=2)
    return transformers.T5EncoderModel(config)


def bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES, num_attention_heads=2))


def both_ways(model, run):
    results = []
    for name in ("sageattn256", "eager"):
        model.eval().set_attn_implementation(name)
        with torch.no_grad():
            results.append(run())
    return results


@pytest.mark.parametrize("always", [False, True], ids=["torch", "quantized"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("make", [gemma, softcapped_gemma, t5, bert])
def test_a_model_gives_what_eager_attention_gives(make, padded, always):
    stats, model, ids = register_transformers(always=always), make(), torch.randint(50, (2, 100))
    keep = torch.arange(100) >= torch.tensor([[0], [30 * padded]])
    out, expected = both_ways(model, lambda: model(ids, attention_mask=keep.long())[0][keep])
    quantizes = always and make is not softcapped_gemma
    assert relative_error(out, expected) < (0.03 if quantizes else 1e-5)
    assert (stats.quantized, sum(stats.exact.values())) == ((2, 0) if quantizes else (0, 2))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_with_a_cache(cache):
    register_transformers()
    model, ids = gemma(), torch.randint(3, 50, (1, 30))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def logits():
        return torch.stack(model.generate(ids, cache_implementation=cache, **options).logits)

    assert relative_error(*both_ways(model, logits)) < 1e-5


def test_grouped_heads_compile_whole_both_ways():
    model, ids = gemma().eval(), torch.randint(50, (1, 100))
    for always in (False, True):
        torch.compiler.reset()
        stats = register_transformers(always=always)
        model.set_attn_implementation("sageattn256")
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        with torch.no_grad():
            out, expected = (each(ids, use_cache=False).logits for each in (compiled, model))
        assert relative_error(out, expected) < 1e-5
        assert stats.quantized == 4 * always


def test_checkpointed_training_is_quantized_in_both_passes():
    stats, model = register_transformers(always=True, train=True), gemma()
    model.gradient_checkpointing_enable()
    ids, found = torch.randint(50, (1, 100)), []
    for name in ("sageattn256", "eager"):
        model.set_attn_implementation(name)
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        found.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    assert relative_error(*found) < 0.06
    assert stats.quantized == 4


def test_a_model_that_it_would_get_wrong_is_refused():
    register_transformers()
    bloom = transformers.BloomConfig(vocab_size=50, hidden_size=64, n_layer=1, n_head=2)
    sinks = transformers.GptOssConfig(**SIZES, **HEADS, num_local_experts=4)
    eager = transformers.SplinterConfig(**SIZES, num_attention_heads=2)
    for config, shown in ((bloom, "bloom"), (eager, "splinter"), (sinks, "s_aux")):
        with pytest.raises(UnsupportedError, match=shown):
            model = transformers.AutoModel.from_config(config, attn_implementation="sageattn256")
            model(torch.randint(50, (1, 10)))
