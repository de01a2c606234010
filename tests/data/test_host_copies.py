import pytest
import torch
from simulated_cuda import CUDA, cuda_device  # noqa: F401

from trainer_cli.data.host_copies import copy_to_device, read_on_host

pytestmark = pytest.mark.usefixtures("cuda_device")


def test_view_of_a_copy_is_read_without_synchronizing():
    source = torch.arange(40)[4:].view(6, 6)
    device_tensor = copy_to_device(source, CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = read_on_host(device_tensor[2:5, 1::2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values.equal(source[2:5, 1::2])


def test_modified_copy_is_read_from_the_device():
    device_tensor = copy_to_device(torch.arange(6), CUDA)
    device_tensor[1:3].zero_()
    assert read_on_host(device_tensor).tolist() == [0, 0, 0, 3, 4, 5]
