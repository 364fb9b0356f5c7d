import pytest
import torch

from raylrl.models.causal_attention import QUERIES_PER_BLOCK, AttentionScoring, attention_by_blocks, causal_attention


def naive(query, key, value, scale, window=None, softcap=None, sinks=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    is_future = torch.ones(len(query), len(key), dtype=torch.bool).triu(len(key) - len(query) + 1)
    is_forgotten = torch.ones_like(is_future).tril(len(key) - len(query) - (window or len(key)))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill(is_future | is_forgotten, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp()
    return torch.einsum("hqk,khd->qhd", weights, value)


def usual(query, key, value, scale, **scoring):
    return causal_attention(query, key, value, AttentionScoring(scale, **scoring))


def errors(fast, queries, keys, key_heads, dtype, offset=0, **scoring):
    """Of the output, and of the gradients of the query, the key and the value."""
    torch.manual_seed(0)
    shapes = (queries, 6, 32), (queries, 6, 32), (keys, key_heads, 32), (keys, key_heads, 32)
    upstream, query, key, value = (torch.randn(shape) for shape in shapes)
    upstream = upstream.to(dtype)
    inputs = [(query + offset).to(dtype), (key + offset).to(dtype), value.to(dtype)]
    outcomes = []
    for attend, precision in ((fast, dtype), (naive, torch.float64)):
        leaves = [tensor.to(precision).clone().requires_grad_() for tensor in inputs]
        output = attend(*leaves, 0.25, **scoring)
        outcomes.append([output, *torch.autograd.grad(output, leaves, upstream.to(precision))])
    return [((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(*outcomes, strict=True)]


@pytest.mark.parametrize("fast", [usual, attention_by_blocks])
@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("queries", "earlier"), [(1, 5), (7, 0), (QUERIES_PER_BLOCK + 1, 0), (2 * QUERIES_PER_BLOCK + 9, 31)]
)
def test_outputs_and_gradients_equal_naive_ones(queries, earlier, key_heads, fast):
    assert max(errors(fast, queries, queries + earlier, key_heads, torch.float32)) < 1e-5


@pytest.mark.parametrize("scoring", [{"window": 1}, {"window": 50}, {"softcap": 1.5}, {"sinks": torch.arange(6.0)}])
def test_windows_soft_caps_and_sinks_hold_across_blocks(scoring):
    output, _, _, value = found = errors(usual, 2 * QUERIES_PER_BLOCK + 9, 300, 2, torch.float32, **scoring)
    assert max([output, value] if scoring.get("window") == 1 else found) < 1e-5  # A lone key's score has no gradient.


def test_what_a_long_branch_keeps_for_the_backward_pass_grows_with_its_length():
    def kept(length):
        sizes = []
        query = torch.ones(length, 2, 16, requires_grad=True)
        key = torch.ones(length + 9, 2, 16)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()), lambda tensor: tensor
        ):
            usual(query, key, key, 0.25)
        return sum(sizes)

    assert kept(2000) < 4.1 * kept(500)


def test_large_scores_lose_nothing_in_bf16():
    """Scores near 200, as key biases give them. Rounded as they are, they would be off by up to a half."""
    output, _, _, value = errors(usual, 150, 170, 2, torch.bfloat16, offset=5)
    assert output < 0.01 and value < 0.01
