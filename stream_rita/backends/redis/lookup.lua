-- Returns the notice, the directory's tag, the directory and some individuals' records.
-- It is one script, so that the records cannot come from after a flush and the rest from before.
-- ARGV[1] is the tag that the caller has. If it is current, the directory is left out.
-- ARGV[2] is the start of the notice that the caller has. If it matches, only that start is returned.
local head = redis.call('HMGET', KEYS[1], 'notice', 'directory_tag')
local notice, tag, records = head[1], head[2], {}
if not notice then return {false, false, false, records} end
if #ARGV[2] > 0 and notice:sub(1, #ARGV[2]) == ARGV[2] then notice = ARGV[2] end
if #ARGV > 2 then records = redis.call('HMGET', KEYS[2], unpack(ARGV, 3)) end
-- Bytes 2 and 3 of a record say how much of it lookups read. Cutting a short one costs more than it saves.
for at = 1, #records do
  local record = records[at]
  if record and #record > 512 then
    local format, low, high = record:byte(1, 3)
    if format == 2 then records[at] = record:sub(1, low + 256 * high) end
  end
end
return {notice, tag, tag ~= ARGV[1] and redis.call('HGET', KEYS[1], 'directory'), records}
