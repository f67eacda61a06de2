// A passage is text that a model wrote, with where each of its chunks ends and how likely each was.

import { copyText, element } from "./dom.js";
import { parseMarkdown } from "./markdown.js";

export function emptyPassage() {
  return { text: "", ends: [], percentages: [] };
}

export function extendPassage(passage, text, logprobs) {
  const total = logprobs.reduce((sum, logprob) => sum + (logprob ?? -Infinity), 0); // JSON has null for -Infinity
  passage.text += text;
  passage.ends.push(passage.text.length);
  passage.percentages.push(logprobs.length ? Math.round(1000 * Math.exp(total)) / 10 : null);
}

/** Returns a function that brings `target` up to date with a growing passage, and shows it as it was written. */
export function plainView(target, passage) {
  let shownLength = 0;
  return () => {
    target.append(shaded(passage, shownLength, passage.text.length));
    shownLength = passage.text.length;
  };
}

/** The same, as Markdown. Blocks that have not changed are left alone, so a selection in them stays. */
export function markdownView(target, passage) {
  const shown = [];
  target.classList.add("markdown");
  return () => {
    const blocks = parseMarkdown(passage.text);
    let numSame = 0;
    while (numSame < shown.length && shown[numSame].id === blocks[numSame]?.id) numSame += 1;
    for (const { built } of shown.splice(numSame)) built.remove();
    for (const block of blocks.slice(numSame)) {
      shown.push({ id: block.id, built: target.appendChild(build(block, passage)) });
    }
  };
}

function build(node, passage) {
  if (!node.tag) return shaded(passage, node.start, node.end);
  const built = element(node.tag, node.properties);
  for (const child of node.children) built.append(build(child, passage));
  return node.tag === "pre" ? codeBlock(built, node.language) : built;
}

function codeBlock(code, language) {
  const copy = element("button", { type: "button", ariaLabel: "Copy the code", onclick: () => copyText(code) }, "Copy");
  const head = element("div", { className: "head" }, element("span", {}, language), copy);
  return element("div", { className: "code" }, head, code);
}

/** Builds a range of a passage's text, with each chunk shaded by how unlikely it was. */
function shaded({ text, ends, percentages }, start, end) {
  const spans = new DocumentFragment();
  let from = start;
  for (let index = chunkAt(ends, start); from < end; index += 1) {
    const to = Math.min(end, ends[index]);
    const percentage = percentages[index];
    const title = percentage === null ? "" : `${percentage}%`; // a thought has no logprobs
    const span = element("span", { className: "token", title }, text.slice(from, to));
    span.style.setProperty("--doubt", 1 - (percentage ?? 100) / 100);
    spans.append(span);
    from = to;
  }
  return spans;
}

/** Finds the chunk that holds a position, by binary search. */
function chunkAt(ends, position) {
  let low = 0;
  let high = ends.length;
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (ends[middle] > position) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}
