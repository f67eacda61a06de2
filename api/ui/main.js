import { call } from "./client.js";
import { find, pause } from "./dom.js";
import { offerModels } from "./playground.js";
import { showPool } from "./pool.js";

const key = find("#key");
key.value = sessionStorage.getItem("key") ?? "";
key.addEventListener("input", () => sessionStorage.setItem("key", key.value));

for (; ; await pause(1000)) {
  if (document.hidden) continue;
  let problem = "";
  try {
    const pool = await (await call("GET", "pool", { signal: AbortSignal.timeout(5000) })).json();
    offerModels(pool.models);
    showPool(pool);
  } catch (error) {
    problem = error.status === 401 ? "This server needs its API key." : error.status ? error.message : "The server does not answer.";
  }
  if (find("#connection").textContent !== problem) find("#connection").textContent = problem;
}
