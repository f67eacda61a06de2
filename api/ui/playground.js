// The playground: what its buttons do, and the exchanges so far.

import { attach, attachedPicture, pictureIsRead, watchAttachment } from "./attachment.js";
import { asCurl } from "./client.js";
import { copyText, find } from "./dom.js";
import { newExchange } from "./exchange.js";
import { fields, fitFields, form, isChat, listModels, readSettings, restoreSettings } from "./form.js";
import { cancelOnAbort, receive, showFigures, submit } from "./reply.js";
import { requestBody } from "./request.js";
import { loadState, saveState } from "./storage.js";
import { appendExchange, redraw, showExchanges } from "./transcript.js";

let exchanges = []; // of both modes
let running = null; // the AbortController of the request that runs

/** Lists the exchanges of the chosen mode. In a chat, exactly these are shown and sent. */
const currentExchanges = () => exchanges.filter((exchange) => exchange.isChat === isChat());

export function showModels(served) {
  const generating = served.filter((model) => model.task === "generate");
  find("#playground-title").parentElement.hidden = generating.length === 0;
  if (listModels(generating)) onModelChange();
}

function onModelChange() {
  const wasChat = isChat();
  fitFields();
  if (isChat() !== wasChat) showTranscript();
  save();
}

function showTranscript() {
  showExchanges(currentExchanges(), fields.markdown.checked);
  fitPrompt();
}

/** Lets the prompt be empty after tool calls, whose results are enough to go on with. */
function fitPrompt() {
  fields.prompt.required = !currentExchanges().at(-1)?.calls.length;
}

function showRefusal(message) {
  find("#refusal").textContent = message;
  find("#refusal").hidden = !message;
}

function hideCurl() {
  find("#curl").hidden = true;
  find("#curl").textContent = "";
}

function save() {
  saveState({ settings: readSettings(), exchanges, attached: attachedPicture() });
}

function draftExchange() {
  const isJson = fields.schema.value.trim() !== "";
  return newExchange({ isChat: isChat(), isJson, prompt: fields.prompt.value, picture: attachedPicture() });
}

async function send() {
  await pictureIsRead();
  if (running) return;
  const exchange = draftExchange();
  let body;
  try {
    body = requestBody(fields, currentExchanges(), exchange, { priority: "interactive" });
  } catch (error) {
    showRefusal(error.message);
    return;
  }

  // The fields are emptied at once, so that nothing typed from now on is erased.
  if (exchange.isChat) {
    fields.prompt.value = "";
    attach(null);
  }
  exchanges.push(exchange);
  showRefusal("");
  hideCurl();
  showFigures("Waiting for the first token…");
  appendExchange(exchange, fields.markdown.checked);
  const sentAt = performance.now();
  await run(exchange, async (signal) => {
    exchange.jobId = await submit(body, signal);
    save();
    await receive(exchange, signal, sentAt);
  });
}

/** Calls `getReply(signal)` as the request that runs, and records in the exchange how it ended. */
async function run(exchange, getReply) {
  const controller = new AbortController();
  setRunning(controller);
  save();
  try {
    await getReply(controller.signal);
  } catch (error) {
    showFigures("");
    if (controller.signal.aborted) {
      exchange.remark = "Stopped";
    } else if (exchange.jobId) {
      exchange.remark = error.message;
      exchange.hasFailed = true;
    } else {
      takeBack(exchange);
      showRefusal(error.message);
    }
  }
  exchange.isOver = true;
  redraw(exchange);
  fitPrompt();
  setRunning(null);
  save();
  const focusIsLost = document.activeElement === document.body || document.activeElement.disabled;
  if (focusIsLost) fields.prompt.focus({ preventScroll: true });
}

/** Moves a prompt that the server did not take from the transcript back to the form. */
function takeBack(exchange) {
  exchanges = exchanges.filter((other) => other !== exchange);
  if (exchange.isChat) {
    fields.prompt.value = [exchange.prompt, fields.prompt.value].filter(Boolean).join("\n");
    if (exchange.picture && !attachedPicture()) attach(exchange.picture);
  }
  showTranscript();
}

function setRunning(controller) {
  running = controller;
  find("#send").disabled = controller !== null;
  find("#stop").disabled = controller === null;
}

/** Shows and copies what Send would send. With nothing to send, that is the last prompt under the current settings. */
async function copyAsCurl() {
  await pictureIsRead();
  const earlier = currentExchanges();
  const hasResults = earlier.at(-1)?.calls.some((call) => call.result);
  const hasDraft = fields.prompt.value || attachedPicture() || hasResults;
  const exchange = hasDraft || earlier.length === 0 ? draftExchange() : earlier.pop();
  const shown = find("#curl");
  try {
    const path = exchange.isChat ? "v1/chat/completions" : "v1/completions";
    shown.textContent = asCurl(path, requestBody(fields, earlier, exchange));
  } catch (error) {
    showRefusal(error.message);
    return;
  }
  showRefusal("");
  shown.hidden = false;
  shown.scrollIntoView({ block: "nearest" });
  copyText(shown);
}

function stop() {
  running?.abort();
}

/** Empties the transcript that is shown. The other mode keeps its own, and its reply goes on. */
function clear() {
  const shown = currentExchanges();
  if (shown.some((exchange) => !exchange.isOver)) stop();
  exchanges = exchanges.filter((exchange) => !shown.includes(exchange));
  attach(null);
  showTranscript();
  showFigures("");
  showRefusal("");
  hideCurl();
  save();
}

/** Shows what the tab had before a reload, and goes on with a reply that was streaming. */
function restore() {
  const state = loadState();
  exchanges = state.exchanges;
  restoreSettings(state.settings);
  attach(state.attached);
  fitFields();
  showTranscript();

  const unfinished = exchanges.find((exchange) => !exchange.isOver);
  if (unfinished?.jobId) {
    run(unfinished, (signal) => {
      cancelOnAbort(unfinished.jobId, signal);
      return receive(unfinished, signal, null);
    });
  } else if (unfinished) {
    takeBack(unfinished);
  }
}

function onKey(event) {
  if (event.isComposing) return; // the key belongs to an input method
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && !event.shiftKey && event.target === fields.prompt) {
    event.preventDefault();
    form.requestSubmit();
  }
}

function onAttachmentChange() {
  hideCurl();
  save();
}

function revealInvalidField({ target }) {
  if (find("#settings").contains(target)) find("#settings").open = true;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
form.addEventListener("invalid", revealInvalidField, { capture: true });
form.addEventListener("input", hideCurl); // it would no longer be the form's request
document.addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab without another event
window.addEventListener("pagehide", save);
fields.model.addEventListener("change", onModelChange);
fields.mode.addEventListener("change", () => {
  fitFields();
  showTranscript();
});
fields.markdown.addEventListener("change", showTranscript);
watchAttachment(onAttachmentChange, showRefusal);
find("#stop").addEventListener("click", stop);
find("#copy").addEventListener("click", copyAsCurl);
find("#clear").addEventListener("click", clear);
restore();
