-- Writes a checkpoint in chunks, so that all of it or none takes effect. The actions are: begin, stage each
-- chunk in a list, seal the list, and then fold each chunk into the live records.
-- Redis cannot undo half a script, so every action is safe to repeat.
local head, records, staged = KEYS[1], KEYS[2], KEYS[3]
local action, stamp = ARGV[1], ARGV[2]

local function get(field)
  return redis.call('HGET', head, field)
end

if action == 'fold' then
  local sealed = get('sealed_header')
  if not sealed then return 'done' end
  local chunk = redis.call('LINDEX', staged, 0)
  if not chunk then
    redis.call('HSET', head, 'stamp', get('writing'), 'header', sealed, 'notice', get('sealed_notice'))
    redis.call('HDEL', head, 'writing', 'sealed_header', 'sealed_notice')
    return 'done'
  end
  -- A worker of format 1 may have died during this fold. Its values had shorter lengths.
  local layout = sealed:byte(1) == 1 and '<I2c0I2c0' or '<I2c0I4c0'
  local fields, count, at = {}, 0, 1
  while at <= #chunk do
    local key, value
    key, value, at = struct.unpack(layout, chunk, at)
    if value == '' then
      redis.call('HDEL', records, key)
    else
      fields[count + 1], fields[count + 2], count = key, value, count + 2
    end
  end
  if count > 0 then redis.call('HSET', records, unpack(fields)) end
  redis.call('LPOP', staged)
  return 'more'
end

if action == 'begin' then
  local base, journal, epoch = ARGV[3], ARGV[4], ARGV[5]
  if get('journal') == journal and tonumber(get('epoch')) > tonumber(epoch) then return 'superseded' end
  if get('sealed_header') then return 'unsettled' end
  if get('stamp') == stamp then return 'done' end
  if base ~= '' and get('stamp') ~= base then return 'rolled_back' end
  redis.call('UNLINK', staged)
  redis.call('HSET', head, 'journal', journal, 'epoch', epoch, 'writing', stamp)
  if base == '' then redis.call('HDEL', head, 'notice') end
  return 'more'
end

-- The other actions continue a write. Redis must still hold that write, with all of its chunks so far.
if get('writing') ~= stamp or get('sealed_header') or redis.call('LLEN', staged) ~= tonumber(ARGV[3]) then
  return 'interrupted'
end

if action == 'stage' then
  redis.call('RPUSH', staged, ARGV[4])
elseif action == 'seal' then
  -- Redis may have lost the directory since it was written, and an older one does not fit these records.
  local held, ours, unknown = get('control'), ARGV[7], ARGV[9]
  local same_topic = held and (held == ours or held == unknown or ours == unknown)
  if ours and (not same_topic or tonumber(get('control_offset')) < tonumber(ARGV[8])) then
    return 'interrupted'
  end
  redis.call('HSET', head, 'sealed_header', ARGV[5], 'sealed_notice', ARGV[6])
  if ARGV[4] == '' then redis.call('UNLINK', records) end
end
return 'more'
