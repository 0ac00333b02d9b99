-- For wrk: posts the file args[1], with the JSON length args[2] and a pause of args[3] ms, if those are not 0.
-- Every distinct reply is saved beside that file, for the caller to check.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  path, replies = args[1], {}
  wrk.method, wrk.body = "POST", io.open(path, "rb"):read("*a")
  wrk.headers["Content-Type"] = "application/json"
  if args[2] ~= "0" then
    wrk.headers["Content-Type"] = "application/octet-stream"
    wrk.headers["Inference-Header-Content-Length"] = args[2]
  end
  if args[3] ~= "0" then
    delay = function() return tonumber(args[3]) end
  end
end

function response(status, headers, body)
  replies[body] = true
end

function done(summary, latency)
  local file = io.open(threads[1]:get("path") .. ".replies", "wb")
  for _, thread in ipairs(threads) do
    for body in pairs(thread:get("replies")) do
      file:write(body, "\0")
    end
  end
  file:close()
  local errors = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
