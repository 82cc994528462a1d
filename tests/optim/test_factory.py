import pytest

from erasing_app.optim.factory import OptimizerConfig


def test_compute_lr_factor_decays_exponentially_after_hold():
    expected = [0.001 ** max(0, (epoch - 100) / 50) for epoch in range(150)]
    config = OptimizerConfig("adam", 2e-4, 0.0, 0.9, False, 0.0, "exponential", (), 0.0, 2 / 3)
    assert [config.compute_lr_factor(epoch, 150) for epoch in range(150)] == pytest.approx(expected)
