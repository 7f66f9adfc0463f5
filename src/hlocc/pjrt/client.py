"""The client, its devices and their memories."""

import ctypes
import os
import threading
from collections.abc import Sequence

import jax
from jaxlib.mlir.dialects import stablehlo

from hlocc import config, driver, toolchain
from hlocc.errors import UsageError
from hlocc.native import libc
from hlocc.native.language import WORD, Words
from hlocc.pjrt import PLATFORM, bridge, protocol
from hlocc.pjrt.distributed import Job
from hlocc.pjrt.native import buffers, errors, records
from hlocc.runtime import devices, discovery
from hlocc.runtime.device import Device, native_library
from hlocc.runtime.gpu import GpuDevice
from hlocc.targets import Target, runs_on
from hlocc.xla_flags import xla_flags

_MAX_CPU_DEVICES = 256


def _cpu_device_count() -> int:
    count = config.CPU_DEVICES.get() or max(jax.config.jax_num_cpu_devices, 0)
    if not count:
        count = (
            config.CPU_DEVICES.read(xla_flags().host_devices or "1", "--xla_force_host_platform_device_count")
            or 1
        )
    if count > _MAX_CPU_DEVICES:
        raise UsageError(f"the host can be shown as at most {_MAX_CPU_DEVICES} devices, not {count}")
    return count


def _open_devices(target: Target) -> list[Device]:
    request = devices.requested_device()
    runtime = "rocm" if target.vendor == "amd" else "cuda"
    visible = jax.config.values.get(f"jax_{runtime}_visible_devices", "all")  # which `local_device_ids` sets
    if target.is_gpu and request in (None, "gpu") and visible != "all":
        return [devices.device_for(target, f"gpu:{ordinal.strip()}") for ordinal in visible.split(",")]
    first = devices.device_for(target, request)
    if not target.is_gpu:
        count = _cpu_device_count()
        return [first] if count == 1 else [devices.host_device(n) for n in range(count)]
    if request == devices.EMULATOR:
        return [devices.device_for(target, f"{request}:{n}") for n in range(_cpu_device_count())]
    if request not in (None, "gpu") or devices.local_rank() is not None:
        return [first]
    gpus = [gpu for gpu in discovery.find_gpus(target.vendor) if runs_on(target, gpu.chip)]
    return [devices.device_for(target, f"gpu:{gpu.ordinal}") for gpu in gpus]


class Client(bridge.Storage):
    def __init__(self) -> None:
        super().__init__()
        self.target = devices.local_target(devices.default_target())
        if not self.target.is_gpu and not devices.is_here(self.target):
            raise UsageError(f"this machine cannot run code for {self.target.name}")
        driver.resolve_options(self.target)  # so that a bad setting is reported at start-up
        toolchain.start_workers(self.target)
        self.devices = _open_devices(self.target)
        uses_nccl = isinstance(self.devices[0], GpuDevice) and not self.devices[0].driver.is_emulated
        self.job = Job(self.target.name, [device.model or device.chip for device in self.devices], uses_nccl)
        self.by_number = dict(zip(self.job.own, self.devices))  # JAX numbers the devices of all processes
        # Held to queue work on several devices. Were two such pieces queued in different orders on two GPUs,
        # each GPU would wait for the other.
        self.several_devices = threading.Lock()
        # The host's own memory can answer to all three names, so programs that offload arrays run there.
        self.memory_kinds = ("device",) if self.target.is_gpu else ("device", "pinned_host", "unpinned_host")
        self.memories: list[dict[str, int]] = []  # for each device, by kind
        self.records = [self._describe(number) for number in range(len(self.job.places))]
        self.by_address = {self.records[number].address: device for number, device in self.by_number.items()}
        self._libraries = bridge.library(), native_library()
        self.layouts = [self._layout(rank) for rank in range(records.MAX_RANK + 1)]
        bridge.state().layouts = Words(self.words(self.layouts))
        memories = [address for number in self.job.own for address in self.memories[number].values()]
        self._handle = records.Handle.new(
            answers=self.answers(
                Client_PlatformName=self.text(PLATFORM),
                Client_PlatformVersion=self.text(
                    f"{self.target.name} {toolchain.fingerprint(self.target)[:16]}"
                ),
                Client_ProcessIndex=self.job.process,
                Client_Devices=self.listed(range(len(self.records))),
                Client_AddressableDevices=self.listed(self.job.own),
                Client_AddressableMemories=(self.words(memories), len(memories)),
            )
        )

    def listed(self, numbers: Sequence[int]) -> tuple[int, int]:
        return self.words(self.records[number].address for number in numbers), len(numbers)

    def _layout(self, rank: int) -> int:
        text = "{" + ",".join(map(str, reversed(range(rank)))) + "}"
        return self.keep(records.Handle.new(answers=self.answers(Layout_Serialize=self.owned_text(text))))

    def _describe(self, number: int) -> records.Device:
        """Builds a device's record, which also serves as its PJRT_DeviceDescription."""
        address = bridge.library().address
        device, place = self.by_number.get(number), self.job.places[number]
        record = records.Device.new(machine=device.machine) if device else records.Device.new()
        memories = {kind: self._memory(record, number, kind) for kind in self.memory_kinds}
        self.memories.append(memories)
        record.memory = memories["device"]
        record.mutex, record.wakeup = (self.words([0] * (libc.OPAQUE_BYTES // WORD)) for _ in range(2))
        if isinstance(device, GpuDevice):
            record.is_emulated = device.driver.is_emulated
            record.describe_error = device.driver.address(
                "error_string" if device.vendor == "amd" else "get_error_string"
            )
        record.answers = self.answers(
            DeviceDescription_Id=number,
            DeviceDescription_ProcessIndex=place.process,
            DeviceDescription_Attributes=(0, 0),
            DeviceDescription_Kind=self.text(place.model),
            DeviceDescription_DebugString=self.text(f"{PLATFORM}:{number}"),
            DeviceDescription_ToString=self.text(f"HloccDevice(id={number}, target={self.target.name})"),
            Device_GetDescription=record.address,
            Device_GetAttributes=(0, 0, 0, address(errors.do_nothing)),
            Device_IsAddressable=int(device is not None),
            Device_LocalHardwareId=self.job.own.index(number) if device else -1,
            Device_AddressableMemories=(self.words(memories.values()), len(memories)),
            Device_DefaultMemory=record.memory,
        )
        return record

    def _memory(self, device: records.Device, device_number: int, kind: str) -> int:
        accessors = map(bridge.library().address, (buffers.get_user_data, buffers.set_user_data))  # type: ignore[arg-type]
        memory = records.Memory.new(
            table=self.words([5 * WORD, 0, records.Memory.SIZE, *accessors]), device=device
        )
        kind_number = self.memory_kinds.index(kind)
        number = device_number * len(self.memory_kinds) + kind_number
        name = self.text(f"HloccMemory(id={number}, kind={kind})")
        memory.answers = self.answers(
            Memory_Id=number,
            Memory_Kind=self.text(kind),
            Memory_Kind_Id=kind_number,
            Memory_DebugString=name,
            Memory_ToString=name,
            Memory_AddressableByDevices=(self.words([device.address]), 1),
        )
        return self.keep(memory)

    def plugin_attributes(self, args: protocol.Plugin_Attributes) -> None:
        """Reports the versions of StableHLO that the plugin reads. JAX writes the newest of them."""
        versions = {"current": stablehlo.get_current_version(), "minimum": stablehlo.get_minimum_version()}
        words: list[int] = []
        for which, version in versions.items():
            name, parts = self.text(f"stablehlo_{which}_version"), self.words(map(int, version.split(".")))
            words += [protocol.NamedValue.SIZE, 0, *name, protocol.INT64_LIST_VALUE, parts, 3]
        args.attributes, args.count = self.words(words), len(versions)

    def client_create(self, args: protocol.Client_Create) -> None:
        args.client = self._handle.address

    def client_lookupdevice(self, args: protocol.Client_LookupDevice) -> None:
        args.device = self._look_up(range(len(self.records)), bridge.read_int32(args.id))

    def client_lookupaddressabledevice(self, args: protocol.Client_LookupAddressableDevice) -> None:
        args.device = self._look_up(self.job.own, bridge.read_int32(args.id))

    def _look_up(self, numbers: Sequence[int], position: int) -> int:
        if not 0 <= position < len(numbers):
            raise UsageError(f"there is no device {position}")
        return self.records[numbers[position]].address

    def own_device(self, address: int) -> Device:
        if address not in self.by_address:
            raise UsageError("the device belongs to another process")
        return self.by_address[address]

    def client_defaultdeviceassignment(self, args: protocol.Client_DefaultDeviceAssignment) -> None:
        (ctypes.c_int * args.count).from_address(args.assignment)[:] = range(args.count)

    def device_memorystats(self, args: protocol.Device_MemoryStats) -> None:
        device = self.own_device(args.device)
        start = list(type(args).FIELDS).index("in_use") * WORD
        ctypes.memset(args.address + start, 0, type(args).SIZE - start)
        device.collect()
        allocator = device.allocator
        args.in_use, args.peak, args.pool = (
            allocator.in_use,
            allocator.peak,
            allocator.in_use + allocator.cached,
        )
        args.allocations, args.largest = allocator.allocations, allocator.largest
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        args.limit = device.total_bytes if isinstance(device, GpuDevice) else host_bytes
        args.has_peak = args.has_pool = args.has_allocations = args.has_largest = args.has_limit = 1
        args.has_reserved = args.has_peak_reserved = 1  # hlocc sets no memory aside, so both are 0
