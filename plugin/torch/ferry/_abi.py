"""include/ferry.h, and the entry points in plugin/torch/*.c, as ctypes sees them."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

LIBRARY_PATH = Path(__file__).absolute().with_name("libnccl-net-ferry.so")

BACKEND_AUTO, BACKEND_CUDA, BACKEND_HOST = range(3)
INT64, INT32 = range(2)
BFLOAT16, FLOAT16, FLOAT32, FLOAT8 = range(4)
UNWEIGHTED, ROUTE_WEIGHTS, GIVEN_WEIGHTS = range(3)
BY_RANK, BY_EXPERT, BY_DISTINCT_EXPERT = range(3)
CLEAR_NOTHING, CLEAR_ROUTING, CLEAR_ALL = range(3)
MAX_RANKS, MAX_TOPK, MAX_EXPERTS, MAX_TOKENS = 1024, 32, 4096, 1 << 24
MAX_ALIGNMENT, MAX_ROW_BYTES = 1 << 16, 1 << 28
INT_MAX, SIZE_MAX = (1 << 31) - 1, (1 << 64) - 1


class Config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("backend", c_int),
        ("sms", c_int),
        ("timeoutMs", c_int),
        ("arenaBytes", c_size_t),
        ("mailboxBytes", c_size_t),
        ("splitDepth", c_int),
        ("splitTokens", c_int),
        ("splitTopk", c_int),
        ("splitRowBytes", c_size_t),
        ("nodeId", c_char_p),
        ("faultTolerant", c_int),
    )


class GroupInfo(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_int),
        ("ranks", c_int),
        ("node", c_int),
        ("nodes", c_int),
        ("backend", c_int),
        ("device", c_int),
        ("sms", c_int),
        ("bulkCopies", c_int),
        ("timeoutMs", c_int),
        ("memoryBytes", c_size_t),
        ("arenaFreeBytes", c_size_t),
    )


class Counters(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("sentBytes", c_uint64),
        ("receivedBytes", c_uint64),
        ("networkBytes", c_uint64),
        ("networkRows", c_uint64),
        ("waitedNs", c_uint64),
    )


class Route(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_int),
        ("topk", c_int),
        ("experts", c_int),
        ("layout", c_int),
        ("strided", c_int),
        ("alignment", c_int),
        ("capacity", c_int64),
        ("table", c_void_p),
        ("tableBytes", c_size_t),
    )


class Events(Structure):
    _fields_ = (("wait", c_void_p), ("waitCount", c_int), ("done", c_void_p))


class CountArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("indices", c_void_p),
        ("indexType", c_int),
        ("local", c_int),
        ("tokensPerRank", c_void_p),
        ("tokensPerNode", c_void_p),
        ("tokensPerExpert", c_void_p),
        ("tokenInRank", c_void_p),
        ("recvPerRank", c_void_p),
        ("recvPerExpert", c_void_p),
        ("recvCapacity", c_void_p),
        ("hostCapacity", c_void_p),
        ("events", Events),
    )


class DispatchArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("hidden", c_int),
        ("dataType", c_int),
        ("tokens", c_void_p),
        ("indices", c_void_p),
        ("indexType", c_int),
        ("weights", c_void_p),
        ("keptRoute", c_int),
        ("scales", c_void_p),
        ("scaleBytes", c_int),
        ("scaleColumnStride", c_int64),
        ("quantize", c_int),
        ("globalScale", c_void_p),
        ("recvRows", c_void_p),
        ("recvScales", c_void_p),
        ("columnMajorScales", c_int),
        ("recvIndices", c_void_p),
        ("recvWeights", c_void_p),
        ("recvSources", c_void_p),
        ("recvCounts", c_void_p),
        ("recvOffsets", c_void_p),
        ("expertTotals", c_void_p),
        ("weighted", c_int),
        ("forwardRows", c_void_p),
        ("weightGrads", c_void_p),
        ("sms", c_int),
        ("split", c_void_p),
        ("events", Events),
        ("clearUnused", c_int),
        ("maxTokens", c_int),
    )


class CombineArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("hidden", c_int),
        ("dataType", c_int),
        ("rows", c_void_p),
        ("tokens", c_void_p),
        ("bias", c_void_p * 2),
        ("weighting", c_int),
        ("weights", c_void_p),
        ("sumWeights", c_int),
        ("rowWeights", c_void_p),
        ("tokenWeights", c_void_p),
        ("sms", c_int),
        ("split", c_void_p),
        ("events", Events),
    )


class TorchTableMap(Structure):
    _fields_ = (
        ("visits", c_int64),
        ("firstStay", c_int64),
        ("arrivalStride", c_int64),
        ("stays", c_int64),
        ("slotStride", c_int64),
        ("picks", c_int64),
        ("pickStride", c_int64),
        ("nowhereBits", c_int64),
    )


ROUTE_SIZE = ctypes.sizeof(Route)

Allgather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
InterruptCheck = ctypes.CFUNCTYPE(c_int)

# CDLL lets go of the GIL, which ranks that are threads need: a call may wait for theirs.
library = ctypes.CDLL(str(LIBRARY_PATH))

library.ferryGetLastError.restype = c_char_p
library.ferryGetLinkString.restype = c_char_p
library.ferryGroupCreate.argtypes = (c_void_p, POINTER(Config), POINTER(c_void_p))
library.ferryGroupCreateWithAllgather.argtypes = (
    c_int,
    c_int,
    Allgather,
    c_void_p,
    POINTER(Config),
    POINTER(c_void_p),
)
library.ferryGroupDestroy.argtypes = (c_void_p,)
library.ferryGroupFindFailed.argtypes = (c_void_p, c_char_p)
library.ferryGroupReset.argtypes = (c_void_p, c_char_p, POINTER(Config), POINTER(c_void_p))
library.ferryGroupGetAsyncError.argtypes = (c_void_p,)
library.ferryGroupGetInfo.argtypes = (c_void_p, POINTER(GroupInfo))
library.ferryGroupGetLink.argtypes = (c_void_p, c_int, POINTER(c_int))
library.ferryGroupGetNode.argtypes = (c_void_p, c_int, POINTER(c_int))
library.ferryGroupGetCounters.argtypes = (c_void_p, c_int, POINTER(Counters))
library.ferryGroupGetSplitTokens.argtypes = (c_void_p, c_int, c_size_t, POINTER(c_int))
library.ferryGroupGetBytesOnNodes.argtypes = (POINTER(Config), c_int, c_int, POINTER(c_size_t))
library.ferryRouteGetBytes.argtypes = (c_void_p, POINTER(Route), POINTER(c_size_t))
library.ferryCount.argtypes = (c_void_p, POINTER(Route), POINTER(CountArgs), c_void_p)
library.ferryDispatch.argtypes = (c_void_p, POINTER(Route), POINTER(DispatchArgs), c_void_p)
library.ferryCombine.argtypes = (c_void_p, POINTER(Route), POINTER(CombineArgs), c_void_p)
library.ferryFinish.argtypes = (c_void_p, c_uint64, c_void_p, c_void_p)
library.ferryBarrier.argtypes = (c_void_p, c_int, c_void_p, c_void_p)
library.ferryGroupAddStream.argtypes = (c_void_p, c_void_p)
library.ferryTorchSetInterruptCheck.argtypes = (c_void_p, InterruptCheck)
library.ferryTorchSetInterruptCheck.restype = None
library.ferryTorchVouchForArrays.argtypes = (c_void_p,)
library.ferryTorchVouchForArrays.restype = None
library.ferryTorchMapTable.argtypes = (c_void_p, POINTER(Route), POINTER(TorchTableMap))
