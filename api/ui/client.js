// Calls to the API. Paths are relative, so the page also works under a proxy's prefix.

import { find, pause } from "./dom.js";

const RETRY_MS = 500;
const SILENCE_MS = 15000; // three missed heartbeats

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(method, path, { body, headers = {}, signal } = {}) {
  const key = String.fromCharCode(...new TextEncoder().encode(find("#key").value.trim())); // a header is bytes
  const response = await fetch(path, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: { ...headers, ...(body && { "content-type": "application/json" }), ...(key && { authorization: `Bearer ${key}` }) },
  });
  if (!response.ok) {
    const reply = await response.json().catch(() => ({}));
    throw new Refusal(reply.error ?? `Status ${response.status}`, response.status);
  }
  return response;
}

/** Yields each of a job's chunks once, however often the connection breaks. */
export async function* follow(jobId, signal, onBreak) {
  for (let lastId = 0; ; await pause(RETRY_MS)) {
    try {
      for await (const { id, data } of events(jobId, lastId, signal)) {
        if (!id) break; // about this API, and not the job
        if (data === "[DONE]") return;
        lastId = id;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new Refusal(chunk.error.message, 400);
        yield chunk;
      }
    } catch (error) {
      if (signal.aborted || error.status < 500) throw error;
    }
    onBreak();
  }
}

async function* events(jobId, lastId, signal) {
  const attempt = new AbortController();
  const options = { headers: { "last-event-id": lastId }, signal: AbortSignal.any([signal, attempt.signal]) };
  const patiently = (promise) => {
    const timer = setTimeout(() => attempt.abort(), SILENCE_MS);
    return promise.finally(() => clearTimeout(timer));
  };
  try {
    const response = await patiently(call("GET", `jobs/${jobId}/stream`, options));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let pending = "", piece; !(piece = await patiently(reader.read())).done; ) {
      const frames = (pending + piece.value).split("\n\n");
      pending = frames.pop();
      for (const frame of frames) {
        const field = (name) => frame.split("\n").find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
        if (field("data")) yield { id: field("id"), data: field("data") };
      }
    }
  } finally {
    attempt.abort();
  }
}

export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = find("#key").value ? ' -H "Authorization: Bearer $API_KEY"' : "";
  const url = quoted(new URL(path, location.href).href);
  return `curl -N ${url} -H 'Content-Type: application/json'${key} -d @- <<'END'\n${JSON.stringify(body)}\nEND\n`; // an image is too long for an argument
}
