"""A quota store in Redis, for many machines. Each account is one hash, which expires with its period."""

import json
import os
from typing import Any

from eventbus._core import sources
from eventbus._spend.estimates import Tally
from eventbus._spend.stores.base import (
    FORMAT_VERSION,
    TIMEOUT_SECONDS,
    Account,
    Ask,
    Change,
    Standing,
    StoreFormatError,
    check_version,
)
from eventbus._support.redis import address_of, impatient_twin

_PREFIX = b"eventbus:quota:"
_FORMAT_KEY = _PREFIX + b"format"
# KEYS: the format, the number of this writer's last change, each change's account, then the ask's.
_SCRIPT = """
local format, changes, number, ask = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3]), cjson.decode(ARGV[4])
local names = {'cost', 'tokens', 'llm_calls'}
local found = redis.call('GET', KEYS[1])
if not found then redis.call('SET', KEYS[1], format) elseif found ~= format then return found end

local function add(account, prefix, amounts, sign)
  for at, name in ipairs(names) do
    if amounts[at] ~= 0 then
      local total = redis.call('HINCRBY', account, prefix .. name, string.format('%d', sign * amounts[at]))
      if total < 0 then redis.call('HSET', account, prefix .. name, 0) end
    end
  end
end
local function hold_in(account, name)
  local hold = redis.call('HGET', account, 'hold:' .. name)
  return hold and cjson.decode(hold)
end
local function drop(account, name, hold)
  if hold then
    redis.call('HDEL', account, 'hold:' .. name)
    add(account, 'held_', hold, -1)
  end
end
local function keep(account, seconds)
  if seconds > 0 then redis.call('EXPIRE', account, seconds) end
end

if #changes > 0 then
  local made = tonumber(redis.call('GET', KEYS[2]) or -1)
  for at, change in ipairs(changes) do
    if number + at - 1 > made then
      local account = KEYS[at + 2]
      drop(account, change.hold, hold_in(account, change.hold))
      add(account, '', change.spent, 1)
      add(account, 'estimated_', change.estimated, 1)
      keep(account, change.seconds)
    end
  end
  redis.call('SET', KEYS[2], math.max(made, number + #changes - 1), 'EX', 86400)
end
if ask == cjson.null then return nil end

local account = KEYS[#KEYS]
if ask.limits == cjson.null then return redis.call('HGETALL', account) end
local earlier = hold_in(account, ask.hold)
for at, name in ipairs(names) do
  if ask.limits[name] then
    local parts = redis.call('HMGET', account, name, 'held_' .. name, 'estimated_' .. name)
    local taken = (parts[1] or 0) + (parts[2] or 0) + (at < 3 and parts[3] or 0) - (earlier and earlier[at] or 0)
    if taken + math.max(ask.needed[at], 1) > ask.limits[name] then return redis.call('HGETALL', account) end
  end
end
if ask.hold ~= '' then
  drop(account, ask.hold, earlier)
  redis.call('HSET', account, 'hold:' .. ask.hold, ask.text)
  add(account, 'held_', ask.needed, 1)
  keep(account, ask.seconds)
end
return nil
"""


class RedisStore:
    def __init__(self, client: Any) -> None:
        self.name = address_of(client)
        self._client = impatient_twin(client, TIMEOUT_SECONDS)
        self._script = self._client.register_script(_SCRIPT)
        self._writer = 0, b""
        self._is_checked = False

    def check(self) -> None:
        if not self._is_checked:
            self._check_format(self._client.get(_FORMAT_KEY))
            self._is_checked = True

    def exchange(self, changes: list[Change], first_number: int, ask: Ask | None) -> Standing | None:
        now = sources.wall_ns() // 10**9
        accounts = [change.account for change in changes] + ([ask.account] if ask else [])
        made = [
            {"hold": hold, "spent": spent, "estimated": estimated, "seconds": _seconds_left(account, now)}
            for account, hold, spent, estimated in changes
        ]
        asked = ask and {
            "limits": ask.limits,
            "hold": ask.hold,
            "needed": ask.needed,
            "text": json.dumps([*ask.needed, ask.expires]),
            "seconds": _seconds_left(ask.account, now),
        }
        if self._writer[0] != os.getpid():  # a forked child numbers its changes anew
            self._writer = os.getpid(), _PREFIX + b"writer:" + os.urandom(16).hex().encode()
        keys = [_FORMAT_KEY, self._writer[1], *map(_key_of, accounts)]
        answer = self._script(keys, [FORMAT_VERSION, json.dumps(made), first_number, json.dumps(asked)])
        if isinstance(answer, bytes):
            self._is_checked = False
            self._check_format(answer)
        return _standing(dict(zip(answer[::2], answer[1::2], strict=True)), ask) if ask and answer is not None else None

    def close(self) -> None:
        """redis-py looks after its connections, across a fork too."""

    def _check_format(self, found: bytes | None) -> None:
        if found not in (None, b"%d" % FORMAT_VERSION):
            check_version(int(found) if found and found.isdigit() else 0, self.name)
            raise StoreFormatError(f"{self.name} is no quota store: its key {_FORMAT_KEY.decode()} holds other data")


def _key_of(account: Account) -> bytes:
    # The user's key comes last, so nothing in it can make it another.
    return b"%s%s:%s" % (_PREFIX, account.period.encode(), account.key)


def _seconds_left(account: Account, now: int) -> int:
    return account.kept_until and max(account.kept_until - now, 1)


def _standing(fields: dict[bytes, bytes], ask: Ask) -> Standing:
    def tally(prefix: str) -> Tally:
        return Tally(*(int(fields.get(f"{prefix}{name}".encode(), 0)) for name in Tally._fields))

    fields.pop(f"hold:{ask.hold}".encode(), None)
    holds = [json.loads(hold) for name, hold in fields.items() if name.startswith(b"hold:")]
    return Standing.of(tally(""), tally("estimated_"), holds, ask.now)
