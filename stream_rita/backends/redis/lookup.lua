-- Gives the notice, the directory's tag, the directory unless the caller has that tag, and each record up to
-- its sections. It is one script, so that the records cannot come from after a flush and the rest from before.
-- If the notice starts with ARGV[2], the caller has it, and gets only that start back.
local head = redis.call('HMGET', KEYS[1], 'notice', 'directory_tag')
local notice, tag, records = head[1], head[2], {}
if not notice then return {false, false, false, records} end
if #ARGV[2] > 0 and notice:sub(1, #ARGV[2]) == ARGV[2] then notice = ARGV[2] end
if #ARGV > 2 then records = redis.call('HMGET', KEYS[2], unpack(ARGV, 3)) end
for at, record in ipairs(records) do
  if record and #record > 3 and record:byte(1) == 2 then
    records[at] = record:sub(1, record:byte(2) + 256 * record:byte(3))
  end
end
return {notice, tag, tag ~= ARGV[1] and redis.call('HGET', KEYS[1], 'directory'), records}
