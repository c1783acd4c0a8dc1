"""Redis in memory. The production `RedisStore` and its Lua scripts run on it unchanged."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

from lupa.lua51 import LuaRuntime

# Redis's `struct` library, for the formats that the scripts use.
_STRUCT = b"""
struct = {}
function struct.unpack(format, packed, at)
  local sizes = assert(({['<I2c0I2c0'] = {2, 2}, ['<I2c0I4c0'] = {2, 4}})[format])
  local function piece(size)
    local length = 0
    for place = size, 1, -1 do length = 256 * length + packed:byte(at + place - 1) end
    local start = at + size
    at = start + length
    return packed:sub(start, at - 1)
  end
  local key = piece(sizes[1])
  local value = piece(sizes[2])
  return key, value, at
end
"""
_lua = LuaRuntime(encoding=None)
_lua.execute(_STRUCT)


@cache
def _compiled(source):
    return _lua.eval(f"function(call, KEYS, ARGV) local redis = {{call = call}}\n{source}\nend".encode())


def _to_lua(reply):
    if isinstance(reply, list):
        return _lua.table(*map(_to_lua, reply))
    return False if reply is None else reply


def _from_lua(reply):
    if reply is None or reply is False:
        return None
    return reply if isinstance(reply, bytes | int) else list(map(_from_lua, reply.values()))


def _encoded(argument):
    return argument if isinstance(argument, bytes) else str(argument).encode()


class Server:
    """A write replaces a key's value and never changes it, so that past states cost little to keep."""

    def __init__(self):
        self.keys, self.history = {}, [{}]

    def remember(self):
        if self.keys != self.history[-1]:
            self.history.append(self.keys.copy())

    def restore(self, state):
        self.keys = state.copy()
        self.remember()

    def call(self, command, key, *arguments):
        held = self.keys.get(key, ())
        match command.decode():
            case "HGET":
                return dict(held).get(arguments[0])
            case "HMGET":
                return list(map(dict(held).get, arguments))
            case "HLEN" | "LLEN":
                return len(held)
            case "HSCAN":  # Three fields a call, and one of them again in the next.
                start = int(arguments[0])
                page = list(dict(held).items())[start : start + 3]
                cursor = start + 2 if start + 3 < len(held) else 0
                return cursor, dict(page)
            case "LINDEX":
                return held[int(arguments[0])] if held else None
            case "HSET":
                self.keys[key] = dict(held) | dict(zip(arguments[::2], arguments[1::2], strict=True))
            case "HDEL":
                self.keys[key] = {name: value for name, value in dict(held).items() if name not in arguments}
            case "RPUSH":
                self.keys[key] = (*held, *arguments)
            case "LPOP":
                self.keys[key] = held[1:]
            case "UNLINK":
                return sum(self.keys.pop(each, None) is not None for each in (key, *arguments))
            case _:
                raise NotImplementedError(command)
        if not self.keys[key]:
            del self.keys[key]
        return 1


class Client:
    """What `RedisStore` uses of redis-py. `effect` runs before each request and before its reply."""

    def __init__(self, server, effect=lambda name: None):
        self._server, self._effect = server, effect

    def register_script(self, source):
        def call(*command):
            return _to_lua(self._server.call(*map(_encoded, command)))

        def run(keys, arguments=()):
            tables = (_lua.table(*map(_encoded, items)) for items in (keys, arguments))
            return _from_lua(self._request(_compiled(source), call, *tables))

        return run

    @contextmanager
    def pipeline(self, transaction):
        assert transaction
        queued = []

        def queue(command):
            return lambda *arguments, **_: queued.append(list(map(_encoded, (command, *arguments))))

        def execute():
            return self._request(lambda: [self._server.call(*command) for command in queued])

        yield SimpleNamespace(hmget=queue("HMGET"), hscan=queue("HSCAN"), execute=execute)

    def __getattr__(self, command):
        return lambda *arguments: self._request(
            self._server.call, *map(_encoded, (command.upper(), *arguments))
        )

    def _request(self, serve, *arguments):
        self._effect("store")
        reply = serve(*arguments)
        self._server.remember()
        self._effect("stored")
        return reply
