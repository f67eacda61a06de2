// An exchange is one prompt and its reply. The transcript shows it, the next request sends it, and a reload keeps it.

import { emptyPassage, extendPassage } from "./passage.js";

/** `picture` is a data URL or null. `isJson` says that the reply follows a schema, and so is not Markdown. */
export function newExchange({ isChat, isJson, prompt, picture }) {
  return {
    isChat,
    isJson,
    prompt,
    picture,
    hadPicture: picture !== null, // a reload may lose the picture itself
    jobId: null,
    lastEventId: 0,
    numTokens: 0,
    thinking: emptyPassage(),
    content: emptyPassage(),
    calls: [], // each has id, name, arguments, and the result that the user typed
    isOver: false,
    remark: "", // why the reply ended early
    hasFailed: false,
  };
}

/** Adds a chunk of a completion's stream or a chat's. */
export function addChunk(exchange, { choices, usage }) {
  for (const choice of choices) {
    const logprobs = logprobsOf(choice);
    const thinking = choice.delta?.reasoning_content;
    const text = choice.text ?? choice.delta.content;
    if (thinking) extendPassage(exchange.thinking, thinking, logprobs);
    if (text) extendPassage(exchange.content, text, logprobs);
    for (const { index, id, function: called } of choice.delta?.tool_calls ?? []) {
      exchange.calls[index] ??= { id, name: called.name, arguments: "", result: "" };
      exchange.calls[index].arguments += called.arguments;
    }
    exchange.numTokens += 1; // each chunk is one token, though a chat lists only those of its content
    if (choice.finish_reason === "length") exchange.remark = "Cut off at the limit";
  }
  if (usage) exchange.numTokens = usage.completion_tokens;
}

function logprobsOf({ logprobs }) {
  if (!logprobs) return [];
  return logprobs.token_logprobs ?? logprobs.content.map((token) => token.logprob);
}

/** Lists the user's message, unless the exchange only followed up on the results of tools. */
export function promptMessages({ prompt, picture }) {
  if (picture) {
    const image = { type: "image_url", image_url: { url: picture } };
    return [{ role: "user", content: [image, { type: "text", text: prompt }] }];
  }
  return prompt ? [{ role: "user", content: prompt }] : [];
}

/** Lists the reply as far as it got, and its calls' results. An empty one counts, since roles must alternate. */
export function replyMessages({ thinking, content, calls }) {
  const reply = { role: "assistant", content: content.text };
  if (thinking.text) reply.reasoning_content = thinking.text;
  if (calls.length) reply.tool_calls = calls.map(asToolCall);
  const results = calls.map(({ id, name, result }) => ({ role: "tool", tool_call_id: id, name, content: result }));
  return [reply, ...results];
}

function asToolCall(call) {
  return { id: call.id, type: "function", function: { name: call.name, arguments: call.arguments } };
}
