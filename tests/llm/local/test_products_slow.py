import pytest
import torch

from clawloop.llm.local import products


@pytest.mark.parametrize("has_onednn", {False, products.HAS_ONEDNN})
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["own dtype", "widened"])
@pytest.mark.parametrize("rows", [1, 9])
def test_every_form_of_a_frozen_matrix_gives_the_plain_product_and_its_gradients(
    monkeypatch, has_onednn, dtype, rows
):
    monkeypatch.setattr(products, "HAS_ONEDNN", has_onednn)
    monkeypatch.setattr(products, "WIDENED_ROWS", 20)
    torch.manual_seed(0)
    weight, gradient = torch.randn(50, 24).to(dtype), torch.randn(rows, 50)
    x, added = torch.randn(rows, 24, requires_grad=True), torch.randn(rows, 50, requires_grad=True)
    frozen, plain = products.Frozen(weight), x @ weight.float().T
    torch.testing.assert_close(frozen(x), plain)
    torch.testing.assert_close(result := frozen(x, added), plain + added)
    gradients = torch.autograd.grad(result, (x, added), gradient)
    torch.testing.assert_close(gradients, (gradient @ weight.float(), gradient))
