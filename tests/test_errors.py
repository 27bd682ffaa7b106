import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from jaxsoftmax import OnlineState

pytestmark = pytest.mark.quick(100)
X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: js.softmax(X, 2), ValueError, "softmax: `axis` 2 is out of range"),
        (lambda: js.softmax(X, [1, -1]), ValueError, r"softmax: `axis` \(1, -1\) names an axis twice"),
        (lambda: js.log_softmax(X, 1.0), TypeError, "log_softmax: `axis` .* got 1.0"),
        (lambda: js.softmax(X, True), TypeError, "softmax: `axis` .* got True"),
        (lambda: jax.jit(js.softmax)(X, 1), TypeError, "softmax: `axis` must be an int"),
        (lambda: js.softmax("abc"), TypeError, "softmax: `x` must be a numeric array, got 'abc'"),
        (lambda: js.softmax(None), TypeError, "softmax: `x` .* got None"),
        (lambda: js.softmax([[1], [1, 2]]), TypeError, "softmax: `x` must be a numeric array"),
        (lambda: js.softmax(X + 1j), TypeError, "softmax: `x` must hold real numbers, got dtype complex64"),
        (lambda: js.softmax(X, where=X), TypeError, "softmax: `where` must be boolean .* float32"),
        (lambda: js.softmax(X, where=[True] * 2), ValueError, r"softmax: `where` has shape \(2,\).*\(2, 3\)"),
        (lambda: js.softmax(X, temperature=-1), ValueError, "softmax: `temperature` .* got -1"),
        (lambda: js.softmax(X, temperature=np.nan), ValueError, "softmax: `temperature` .* got nan"),
        (lambda: js.softmax(X, temperature=None), TypeError, "softmax: `temperature` .* got None"),
        (lambda: js.softmax(X, temperature=[1, 2, 3]), ValueError, r"`temperature` has shape \(3,\).*\(2,\)"),
        (lambda: js.softmax(X, implementation="fast"), ValueError, "softmax: `implementation` .* got 'fast'"),
        (lambda: js.softmax(X, axis_name="d"), ValueError, "softmax: `axis_name` 'd' is not an axis"),
        (lambda: js.masked_softmax(X, [1, 0]), ValueError, r"masked_softmax: `mask` has shape \(2,\)"),
        (lambda: js.logsumexp(X, b=[1, 2]), ValueError, r"logsumexp: `b` has shape \(2,\)"),
        (lambda: js.logsumexp(X, -3), ValueError, "logsumexp: `axis` -3 is out of range"),
        (lambda: js.online_softmax(X, block_size=0), ValueError, "online_softmax: `block_size` .* got 0"),
        (
            lambda: js.online_logsumexp(X, block_size=2.0),
            TypeError,
            "online_logsumexp: `block_size` .* got 2.0",
        ),
        (lambda: OnlineState.empty(dtype=int), TypeError, "OnlineState.empty: `dtype` .* got int"),
        (lambda: OnlineState.empty(5).update(X), ValueError, r"OnlineState.update: `chunk` .*\(2,\).*\(5,\)"),
        (
            lambda: OnlineState.empty(2).normalize(X[0]),
            ValueError,
            r"OnlineState.normalize: `chunk` .*\(\).*\(2,\)",
        ),
        (lambda: OnlineState.empty().merge(X), TypeError, "OnlineState.merge: `other` .* got ndarray"),
    ],
)
def test_the_message_names_the_function_the_argument_and_the_value(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_insisting_on_a_kernel_says_why_there_is_none():
    insistent = jax.jit(lambda x: js.softmax(x, implementation="kernel"))
    with pytest.raises(ValueError, match=r"softmax: implementation='kernel' .* this platform has no kernels"):
        insistent.trace(X).lower(lowering_platforms=("tpu",))
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(insistent)(X)
    with pytest.raises(ValueError, match="implementation='kernel' is not available"):
        insistent(X.astype(jnp.float8_e5m2))
