import pytest

from attnbench.kernels.cuda.runtime import current_gpu, why_no_gpu
from tests.kernels.cuda.host_model import host_gpu


@pytest.fixture
def model():
    with host_gpu() as gpu:
        yield gpu


@pytest.fixture
def hardware():
    if reason := why_no_gpu():
        pytest.skip(reason)
    return current_gpu()


@pytest.fixture(params=["model", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    """Each test that takes this runs twice: on the host model, and on a real GPU where there is one."""
    return request.getfixturevalue(request.param)
