"""What takes more than one process or start: the disk cache, DistributedDataParallel and imports."""

import subprocess
import sys

import pytest
import torch
from pytorch.comparing import assert_matches_eager
from torch._dynamo.utils import counters

TRAIN_TWO_RANKS = """
import copy, sys, torch, torch.distributed as dist

rank, device = int(sys.argv[1]), sys.argv[3]
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)

class Model(torch.nn.Sequential):  # Dynamo does not start a graph in torch's own code
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x

model = Model(*(x for _ in range(3) for x in (torch.nn.Linear(600, 600), torch.nn.Tanh()))).to(device)
twin, batches = copy.deepcopy(model), torch.randn(2, 4, 600).to(device)
parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
ours = torch.compile(parallel, backend="hlocc", options={"allow_eager": False})
for _ in range(4):  # the later steps replay graphs
    ours(batches[rank]).square().mean().backward()
    twin(batches).square().mean().backward()
torch.testing.assert_close([x.grad for x in model.parameters()], [x.grad for x in twin.parameters()])
assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 1, "the graph was not split by bucket"
dist.destroy_process_group()
"""


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_traces_nothing(dynamic, device):
    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).tanh() * torch.tensor(
            [2.0], device=device
        )

    x = torch.randn(2, 9, 16, device=device, requires_grad=True)
    hits = []
    for options in {}, {}, {"deterministic": True}:
        torch._dynamo.reset()
        counters.clear()
        assert_matches_eager(function, x, dynamic=dynamic, **options)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, device):
    commands = [[sys.executable, "-c", TRAIN_TWO_RANKS, rank, tmp_path / "store", device] for rank in "01"]
    ranks = [subprocess.Popen(command) for command in commands]
    assert [rank.wait(300) for rank in ranks] == [0, 0]


def test_hlocc_does_not_import_torch():
    script = "import sys, hlocc.cli, hlocc.api, hlocc.pytorch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
