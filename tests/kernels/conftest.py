import pytest
import torch


@pytest.fixture(params=[1, 3])
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(original_count)
