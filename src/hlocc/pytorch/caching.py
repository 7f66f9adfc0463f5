"""Joins AOTAutograd's disk cache, which holds the traced graphs."""

import contextlib
from collections.abc import Collection, Iterator
from unittest import mock

import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import codecache
from torch._subclasses.fake_tensor import unset_fake_temporarily

from hlocc import toolchain
from hlocc.pytorch.settings import Settings
from hlocc.targets import parse_target


@contextlib.contextmanager
def caching_graphs(settings: Settings, gpus: Collection[torch.device]) -> Iterator[None]:
    """Keys the entries by what decides hlocc's graphs, since the cache knows nothing of back ends.

    The key's parts that describe Inductor's code generators are left out. They import all of Inductor and hash
    the files of torch and Triton, which takes longer than most of hlocc's compiles.
    """
    ours = toolchain.fingerprint(parse_target("cpu")), settings, sorted(map(torch.cuda.get_device_name, gpus))
    version = f"{torch.__version__} {torch.version.git_version}".encode()
    with (
        torch.compiler.config.patch(cache_key_tag=f"{torch.compiler.config.cache_key_tag} hlocc {ours}"),
        # A bundled entry is written only once both graphs exist.
        aot_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        mock.patch.multiple(codecache, init_backend_registration=lambda: None, torch_key=lambda: version),
        mock.patch.object(codecache.CacheBase, "get_system", dict),
        # A constant on a GPU is copied to be stored, which fake tensors' mode would refuse.
        mock.patch.object(
            AOTAutogradCache, "save", staticmethod(unset_fake_temporarily()(AOTAutogradCache.save))
        ),
    ):
        yield
