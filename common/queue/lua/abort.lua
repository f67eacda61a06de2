-- Ends a job early. Arguments: id, status, the last event.

abort_job(unpack(ARGV))
