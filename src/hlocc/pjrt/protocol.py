"""The PJRT C API, as data. The reference is XLA's xla/pjrt/c/pjrt_c_api.h, version 0.114.

Every function takes the address of a struct and returns an error or null. The struct starts with its size
and an extension pointer. Each of the fields listed here has a word to itself; of one that is narrower in C,
only the low bytes may be read. `protocol.Buffer_Dimensions` is the struct of that function.
"""

import functools
from typing import Any, NamedTuple

from hlocc.ir import dtypes
from hlocc.native.language import Struct

VERSION = (0, 114)
SLOT_COUNT = 138

CANCELLED, INVALID_ARGUMENT, RESOURCE_EXHAUSTED, UNIMPLEMENTED, INTERNAL = 1, 3, 8, 12, 13
INT64_LIST_VALUE, FLOAT_VALUE = 2, 3

_TYPE_NAMES = (
    "invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz "
    "f8e5m2fnuz f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn"
)
ELEMENT_TYPES = [dtypes.BY_NAME.get(name) for name in _TYPE_NAMES.split()]
TYPE_CODES = {dtype: code for code, dtype in enumerate(ELEMENT_TYPES) if dtype}

# Slot, name and fields. A slot that is not listed reports UNIMPLEMENTED.
_CORE = """
0   Error_Destroy                     error
1   Error_Message                     error message size
2   Error_GetCode                     error code
3   Plugin_Initialize
4   Plugin_Attributes                 attributes count
5   Event_Destroy                     event
6   Event_IsReady                     event is_ready
7   Event_Error                       event
8   Event_Await                       event
9   Event_OnReady                     event callback user_arg
10  Client_Create                     options count get get_arg put put_arg client
11  Client_Destroy                    client
12  Client_PlatformName               client text size
13  Client_ProcessIndex               client index
14  Client_PlatformVersion            client text size
15  Client_Devices                    client devices count
16  Client_AddressableDevices         client devices count
17  Client_LookupDevice               client id device
18  Client_LookupAddressableDevice    client id device
19  Client_AddressableMemories        client memories count
20  Client_Compile                    client program options options_size executable
21  Client_DefaultDeviceAssignment    client replicas_and_partitions count assignment
22  Client_BufferFromHostBuffer       client data type dims rank strides stride_count semantics device memory \
                                      layout done buffer
23  DeviceDescription_Id              description id
24  DeviceDescription_ProcessIndex    description index
25  DeviceDescription_Attributes      description count attributes
26  DeviceDescription_Kind            description text size
27  DeviceDescription_DebugString     description text size
28  DeviceDescription_ToString        description text size
29  Device_GetDescription             device description
30  Device_IsAddressable              device is_addressable
31  Device_LocalHardwareId            device id
32  Device_AddressableMemories        device memories count
33  Device_DefaultMemory              device memory
34  Device_MemoryStats                device in_use peak has_peak allocations has_allocations largest \
                                      has_largest limit has_limit reserved has_reserved peak_reserved \
                                      has_peak_reserved reservable has_reservable free_block has_free_block \
                                      pool has_pool peak_pool has_peak_pool peak_allocated has_peak_allocated
35  Memory_Id                         memory id
36  Memory_Kind                       memory text size
37  Memory_DebugString                memory text size
38  Memory_ToString                   memory text size
39  Memory_AddressableByDevices       memory devices count
40  Executable_Destroy                executable
41  Executable_Name                   executable text size
42  Executable_NumReplicas            executable count
43  Executable_NumPartitions          executable count
44  Executable_NumOutputs             executable count
45  Executable_SizeOfGeneratedCodeInBytes  executable size
46  Executable_GetCostAnalysis        executable count properties
47  Executable_OutputMemoryKinds      executable count texts sizes
48  Executable_OptimizedProgram       executable program
49  Executable_Serialize              executable text size owner deleter
50  LoadedExecutable_Destroy          executable
51  LoadedExecutable_GetExecutable    loaded executable
52  LoadedExecutable_AddressableDevices  executable devices count
53  LoadedExecutable_Delete           executable
54  LoadedExecutable_IsDeleted        executable is_deleted
55  LoadedExecutable_Execute          executable options arguments device_count argument_count outputs \
                                      events device
56  Executable_DeserializeAndLoad     client text size executable options options_size
58  Buffer_Destroy                    buffer
59  Buffer_ElementType                buffer type
60  Buffer_Dimensions                 buffer dims rank
61  Buffer_UnpaddedDimensions         buffer dims rank
62  Buffer_DynamicDimensionIndices    buffer indices count
64  Buffer_OnDeviceSizeInBytes        buffer size
65  Buffer_Device                     buffer device
66  Buffer_Memory                     buffer memory
67  Buffer_Delete                     buffer
68  Buffer_IsDeleted                  buffer is_deleted
69  Buffer_CopyToDevice               buffer device copy
70  Buffer_ToHostBuffer               buffer layout data size event
71  Buffer_IsOnCpu                    buffer is_on_cpu
72  Buffer_ReadyEvent                 buffer event
73  Buffer_UnsafePointer              buffer pointer
74  Buffer_IncreaseExternalReferenceCount  buffer
75  Buffer_DecreaseExternalReferenceCount  buffer
76  Buffer_OpaqueDeviceMemoryDataPointer   buffer pointer
90  Executable_OutputElementTypes     executable types count
91  Executable_OutputDimensions       executable count dims ranks
92  Buffer_CopyToMemory               buffer memory copy
94  Executable_Fingerprint            executable text size
96  Executable_GetCompiledMemoryStats executable code arguments outputs aliases scratch host_code \
                                      host_arguments host_outputs host_aliases host_scratch peak total \
                                      allocated indefinite unpadded
97  Memory_Kind_Id                    memory id
117 LoadedExecutable_GetDeviceAssignment  executable text size owner deleter
124 Executable_GetCompileOptions      executable text size owner deleter
128 Device_GetAttributes              device attributes count owner deleter
130 LoadedExecutable_AddressableDeviceLogicalIds  executable ids count
132 Error_ForEachPayload              error visitor user_arg
134 Executable_ParameterMemoryKinds   executable count texts sizes
"""
_LAYOUTS = """
0   Layout_Destroy                    layout
1   Layout_Serialize                  layout text size owner deleter
2   Client_GetDefaultLayout           client type dims rank layout
3   Buffer_MemoryLayout               buffer layout
4   Topology_GetDefaultLayout         topology type dims rank layout
5   Executable_GetOutputLayouts       executable count layouts
6   Executable_GetParameterLayouts    executable count layouts
"""
_SHARDINGS = """
0   Executable_ParameterShardings     executable count texts sizes
1   Executable_OutputShardings        executable count texts sizes
"""
# From profiler_c_api.h. These structs have no extension pointer, but those for its errors are like the ones above.
_PROFILER = """
0   Profiler_Create                   options options_size profiler
1   Profiler_Destroy                  profiler
2   Profiler_Start                    profiler
3   Profiler_Stop                     profiler
4   Profiler_CollectData              profiler buffer size
"""
PROFILER_EXTENSION = 1
_OTHER_STRUCTS = {
    "NamedValue": "name name_size type value count",
    "Program": "code size format format_size",
    "ExecuteOptions": "sends receives send_count receive_count launch_id kept_arguments kept_count",
    "TiledLayout": "tiled_size tiled_extension minor_to_major rank",
}


class Function(NamedTuple):
    extension: int | None  # its PJRT_Extension_Type, or None for the main table
    slot: int
    fields: tuple[str, ...]


FUNCTIONS = {
    name: Function(extension, int(slot), tuple(fields))
    for extension, table in ((None, _CORE), (4, _LAYOUTS), (19, _SHARDINGS), (PROFILER_EXTENSION, _PROFILER))
    for slot, name, *fields in map(str.split, table.strip().splitlines())
}
NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}


@functools.cache
def struct(name: str) -> Any:
    fields = FUNCTIONS[name].fields if name in FUNCTIONS else _OTHER_STRUCTS[name].split()
    header = ("struct_size",) if name.startswith("Profiler_") else ("struct_size", "extension")
    return type(name, (Struct,), {"__annotations__": dict.fromkeys((*header, *fields), int)})


def __getattr__(name: str) -> Any:
    if name not in FUNCTIONS and name not in _OTHER_STRUCTS:
        raise AttributeError(name)
    return struct(name)
