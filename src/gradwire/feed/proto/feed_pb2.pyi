from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChallengeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Nonce(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: bytes
    def __init__(self, value: _Optional[bytes] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Roster(_message.Message):
    __slots__ = ("sources", "feeders", "grpc_only")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    FEEDERS_FIELD_NUMBER: _ClassVar[int]
    GRPC_ONLY_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedScalarFieldContainer[str]
    feeders: _containers.RepeatedCompositeFieldContainer[Feeder]
    grpc_only: bool
    def __init__(self, sources: _Optional[_Iterable[str]] = ..., feeders: _Optional[_Iterable[_Union[Feeder, _Mapping]]] = ..., grpc_only: bool = ...) -> None: ...

class Feeder(_message.Message):
    __slots__ = ("port", "local_name", "crashes")
    PORT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    port: int
    local_name: str
    crashes: _containers.RepeatedCompositeFieldContainer[Crash]
    def __init__(self, port: _Optional[int] = ..., local_name: _Optional[str] = ..., crashes: _Optional[_Iterable[_Union[Crash, _Mapping]]] = ...) -> None: ...

class Crash(_message.Message):
    __slots__ = ("pid", "how", "reader", "ticket", "sample")
    PID_FIELD_NUMBER: _ClassVar[int]
    HOW_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    how: str
    reader: int
    ticket: int
    sample: int
    def __init__(self, pid: _Optional[int] = ..., how: _Optional[str] = ..., reader: _Optional[int] = ..., ticket: _Optional[int] = ..., sample: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data", "port")
    DATA_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    port: int
    def __init__(self, data: _Optional[bytes] = ..., port: _Optional[int] = ...) -> None: ...
