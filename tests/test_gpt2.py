"""The GPT-2 example, on the real distilgpt2, which is downloaded on the first run."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.slow
gpt2 = pytest.importorskip("examples.gpt2", exc_type=ModuleNotFoundError)

TEXT = (
    "The ferry left the harbour a little after six, and by the time it had passed the last of the islands "
    "most of the passengers were asleep. Only a boy and his grandmother stayed on deck to watch the lights "
    "go out, one village after another, until there was nothing left to see but the wake and the stars."
)


@pytest.fixture(autouse=True)
def _default_promotion_and_full_precision():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def model():
    config, weights, tokenizer = gpt2.load()
    return config, weights, jnp.array([tokenizer.encode(TEXT).ids])


@pytest.mark.oldest
def test_perplexity_and_gradients_match_transformers(model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).double().eval()
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(gpt2.MODEL).encode(TEXT)])
    desired = torch.nn.functional.cross_entropy(theirs(tokens).logits[0, :-1], tokens[0, 1:])
    desired.backward()
    loss, gradients = jax.value_and_grad(gpt2.loss, 1)(*model)
    gradients["wte.weight"] = gradients["embedding"].T
    np.testing.assert_allclose(np.exp(loss), desired.exp().item(), rtol=1e-4)
    for name, weight in theirs.transformer.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-3 * weight.grad.abs().max().item())


def test_greedy_decoding_with_a_cache_picks_what_the_whole_model_would(model):
    config, weights, tokens = model
    prompts = tokens[0, :20].reshape(2, 10)
    added = gpt2.generate(config, weights, jax.random.key(0), prompts, 6, top_k=1)
    hidden, _ = jax.jit(gpt2.transformer, static_argnums=0)(config, weights, jnp.hstack([prompts, added]))
    np.testing.assert_array_equal(added, (hidden[:, 9:-1] @ weights["embedding"]).argmax(-1))


def test_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpt2.py", TEXT, "--tokens", "3"])
    gpt2.main()
    perplexity, added = re.fullmatch(
        rf"Perplexity: (.*?)\n{TEXT}(.*)\n", capsys.readouterr().out, re.S
    ).groups()
    assert 10 < float(perplexity) < 100  # A model with a broken layer scores thousands.
    assert added
