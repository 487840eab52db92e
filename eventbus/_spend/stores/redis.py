"""A quota store in Redis, for many machines. Each account is one hash, which expires with its period."""

import contextlib
import hashlib
import json
import os
from typing import Any

from eventbus._core import sources
from eventbus._spend.estimates import Tally
from eventbus._spend.stores import base
from eventbus._spend.stores.base import Ask, Change, Decision, Hold, Reached, Standing, StoreFormatError
from eventbus._support.patches import require
from eventbus._support.redis import address_of, impatient_twin

_PREFIX = b"eventbus:quota:"
_FORMAT_KEY = _PREFIX + b"format"
# KEYS: the format, the number of this writer's last change, each change's account, then each ask's.
# The rules are those of `Row`. Each account also keeps the sum of its holds, and a time before which none expires,
# so that most asks need not read them all.
_SCRIPT = """
local format, changes, number, asks = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3]), cjson.decode(ARGV[4])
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
local function put(account, name, text)
  local hold = cjson.decode(text)
  redis.call('HSET', account, 'hold:' .. name, text)
  add(account, 'held_', hold, 1)
  if hold[4] < tonumber(redis.call('HGET', account, 'next_expiry') or 0) then
    redis.call('HSET', account, 'next_expiry', hold[4])
  end
end
local function expired_in(account, ask)
  local sums, next_expiry = {0, 0, 0}, 1e12
  if tonumber(redis.call('HGET', account, 'next_expiry') or 0) > ask.now then return sums end
  local fields = redis.call('HGETALL', account)
  for field = 1, #fields, 2 do
    if string.sub(fields[field], 1, 5) == 'hold:' then
      local hold = cjson.decode(fields[field + 1])
      next_expiry = math.min(next_expiry, hold[4])
      if hold[4] <= ask.now and fields[field] ~= 'hold:' .. ask.hold then
        for at = 1, 3 do sums[at] = sums[at] + hold[at] end
      end
    end
  end
  if #fields > 0 then redis.call('HSET', account, 'next_expiry', next_expiry) end
  return sums
end
-- A life is only ever made longer, so that a writer whose clock is ahead cannot end it.
local function keep(account, seconds)
  if seconds > 0 and redis.call('TTL', account) < seconds then redis.call('EXPIRE', account, seconds) end
end

if #changes > 0 then
  local made = tonumber(redis.call('GET', KEYS[2]) or -1)
  for at, change in ipairs(changes) do
    if number + at - 1 > made then
      local account = KEYS[at + 2]
      drop(account, change.hold, hold_in(account, change.hold))
      if change.text ~= cjson.null then put(account, change.hold, change.text) end
      add(account, '', change.spent, 1)
      add(account, 'estimated_', change.estimated, 1)
      add(account, 'unknown_', change.unknown, 1)
      keep(account, change.seconds)
    end
  end
  redis.call('SET', KEYS[2], math.max(made, number + #changes - 1), 'EX', 86400)
end

local function decide(account, ask)
  local earlier, expired = hold_in(account, ask.hold), expired_in(account, ask)
  local fits, totals, used, reached = ask.limits ~= cjson.null, {}, {}, {}
  for at, name in ipairs(names) do
    local parts = redis.call('HMGET', account, name, 'estimated_' .. name, 'held_' .. name, 'unknown_' .. name)
    local spent, estimated = (parts[1] or 0) + (at == 3 and expired[at] or 0), (parts[2] or 0) + expired[at]
    local held, unknown = (parts[3] or 0) - (earlier and earlier[at] or 0) - expired[at], tonumber(parts[4] or 0)
    totals[at], totals[at + 3], totals[at + 6], totals[at + 9] = spent, estimated, held, unknown
    used[name] = spent + (at < 3 and estimated or held)
    if fits and ask.limits[name] then
      fits = used[name] + (at < 3 and held or 0) + math.max(ask.needed[at], 1) <= ask.limits[name]
        and not (ask.refuses_unknown and unknown > 0)
    end
  end
  if fits and ask.hold ~= '' then
    drop(account, ask.hold, earlier)
    put(account, ask.hold, ask.text)
    used.llm_calls = used.llm_calls + ask.needed[3]
    keep(account, ask.seconds)
  end
  for _, threshold in ipairs(ask.thresholds) do
    local name, amount = threshold[1], used[threshold[2]]
    if amount >= threshold[3] then
      table.insert(reached, {name, amount, redis.call('HSETNX', account, 'warned:' .. name, 1)})
    end
  end
  return {fits and 1 or 0, totals, reached}
end

local answers = {found and 1 or 0}
for at, ask in ipairs(asks) do answers[at + 1] = decide(KEYS[2 + #changes + at], ask) end
return answers
"""
_SCRIPT_ID = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


class RedisStore(base.Store):
    """It needs no lock, as Redis runs one script at a time. redis-py looks after its connections across a fork."""

    def __init__(self, client: Any) -> None:
        self.name = address_of(client)
        self._client = impatient_twin(client, base.TIMEOUT_SECONDS)
        self._no_script = require("redis.exceptions", "redis", "A Redis store").NoScriptError
        self._writer = 0, b""
        self._has_answered = False

    def exchange(self, changes: list[Change], first_number: int, asks: list[Ask]) -> list[Decision]:
        now = sources.wall_ns() // 10**9
        if self._writer[0] != os.getpid():  # a forked child numbers its changes anew
            self._writer = os.getpid(), _PREFIX + b"writer:" + os.urandom(16).hex().encode()
        accounts = [change.account for change in changes] + [ask.account for ask in asks]
        # The user's key comes last, so nothing in it can make it another.
        keys = [_FORMAT_KEY, self._writer[1], *(b"%s%s:%s" % (_PREFIX, at.period.encode(), at.key) for at in accounts)]
        made = json.dumps([_written(change, change.held, now) for change in changes])
        asked = json.dumps([_written(ask, (*ask.needed, ask.expires), now) for ask in asks])
        reply = self._run(len(keys), *keys, base.FORMAT_VERSION, made, first_number, asked)
        if isinstance(reply, bytes):
            self._check_version(int(reply) if reply.isdigit() else 0)
            raise StoreFormatError(f"{self.name} is no quota store: its key {_FORMAT_KEY.decode()} holds other data")
        had_format, *answers = reply
        self.was_emptied |= self._has_answered and not had_format
        self._has_answered = True
        return [_read_decision(*answer) for answer in answers]

    def _run(self, *arguments: object) -> Any:
        # redis-py's own `Script` takes three round trips to load one, which on a slow network is the whole deadline.
        if self._has_answered:
            with contextlib.suppress(self._no_script):
                return self._client.evalsha(_SCRIPT_ID, *arguments)
        return self._client.eval(_SCRIPT, *arguments)


def _written(item: Change | Ask, hold: Hold | None, now: int) -> dict[str, object]:
    """A hold goes as text, since Lua would round its numbers in writing them."""
    seconds_left = item.account.kept_until and max(item.account.kept_until - now, 1)
    return item._asdict() | {"account": None, "text": hold and json.dumps(hold), "seconds": seconds_left}


def _read_decision(is_granted: int, totals: list[int], reached: list[Any]) -> Decision:
    standing = Standing(Tally(*totals[:3]), Tally(*totals[3:6]), Tally(*totals[6:9]), Tally(*totals[9:]))
    thresholds = [Reached(name.decode(), amount, bool(is_news)) for name, amount, is_news in reached]
    return Decision(bool(is_granted), standing, thresholds)
