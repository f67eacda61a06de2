"""OpenAI's Responses API. A response is a job, and its events are a fold of that job's log."""
