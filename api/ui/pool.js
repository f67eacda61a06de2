// Shows what GET /pool says.

import { chart } from "./chart.js";
import { element, find, number, setText } from "./dom.js";
import { noteMoves, showJobsAndBatches } from "./jobs.js";
import { showPoolNotices } from "./pool-notices.js";
import { fillTable } from "./table.js";

const plotThroughput = chart(find("#throughput"));
const plotFirstToken = chart(find("#first-token"));
const plotGap = chart(find("#gap"));
let shownAt = null;

export function showPool(pool) {
  const workers = pool.models.flatMap((model) => model.workers);
  const modelColumn = modelColumns(pool.models);
  shownAt = new Date();
  find("#pool").classList.remove("stale");
  setText(find("#pool-age"), "");
  plotCharts(pool.models.filter((model) => model.task === "generate").flatMap((model) => model.workers));
  noteMoves(() => {
    showWorkers(workers, modelColumn);
    showQueues(pool.models, modelColumn);
    showJobsAndBatches(pool);
  });
  showPoolNotices(pool);
}

/** Greys out what the last refresh showed, and says how old it is. */
export function showPoolAsStale() {
  find("#pool").classList.add("stale");
  if (shownAt) setText(find("#pool-age"), `out of date since ${shownAt.toLocaleTimeString()}`);
  for (const plot of [plotThroughput, plotFirstToken, plotGap]) plot(null);
}

/** Names a row's model if there are several, and its task if any does not generate. */
function modelColumns(models) {
  const columns = models.length > 1 ? { Model: (item) => item.model_id } : {};
  if (models.every((model) => model.task === "generate")) return columns;
  return { ...columns, Task: (item) => models.find((model) => model.id === item.model_id)?.task ?? "" };
}

function plotCharts(workers) {
  const tokensPerSecond = sum(workers.map((worker) => worker.tokens_per_second));
  const numRunning = sum(workers.map((worker) => worker.running));
  const waits = workers.map((worker) => worker.first_token_s).filter((wait) => wait !== null);
  plotThroughput(tokensPerSecond);
  plotFirstToken(waits.length ? (1000 * sum(waits)) / waits.length : null);
  plotGap(tokensPerSecond && numRunning ? (1000 * numRunning) / tokensPerSecond : null);
}

function showWorkers(workers, modelColumn) {
  const columns = {
    Worker: (worker) => worker.id,
    ...modelColumn,
    "Runs on": (worker) => `${worker.device}, ${worker.dtype}`,
    Running: (worker) => (worker.accepting ? worker.running : `${worker.running}, takes no more`),
    Waiting: (worker) => worker.waiting,
    "Tokens/s": (worker) => number(worker.tokens_per_second),
    Cache: (worker) => bar(worker.cache_usage, `${number(100 * worker.cache_usage, 1)}%`),
  };
  const rows = workers.map((worker) => ({ ...worker, key: worker.id }));
  fillTable(find("#workers"), rows, columns, "None is alive. Jobs wait until one is.");
}

function showQueues(models, modelColumn) {
  const queues = [];
  for (const model of models) {
    for (const [lane, queue] of Object.entries(model.queues)) {
      queues.push({ key: `${model.id} ${lane}`, model_id: model.id, lane, ...queue });
    }
  }
  const columns = {
    Lane: (queue) => queue.lane,
    ...modelColumn,
    Sequences: (queue) => number(queue.depth),
    Unclaimed: (queue) => number(queue.unclaimed),
    "Longest wait": (queue) => (queue.unclaimed ? `${number(queue.age_s, 1)} s` : "–"),
  };
  fillTable(find("#queues"), queues, columns);
}

function bar(value, text) {
  const progress = element("progress", { value, ariaLabel: text });
  return element("span", {}, progress, text);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
