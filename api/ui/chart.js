// A line of the last two minutes' values. One that is null leaves a gap.

import { number } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const POINTS = 120;

export function chart(figure) {
  const svg = figure.appendChild(document.createElementNS(SVG, "svg"));
  const path = svg.appendChild(document.createElementNS(SVG, "path"));
  svg.setAttribute("viewBox", `0 0 ${POINTS} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  let values = [];

  return (latest) => {
    values = [...values.slice(-POINTS), latest];
    const top = Math.max(1, ...values);
    const point = (value, index) => `${(index * POINTS) / Math.max(30, values.length - 1)} ${1 - value / top}`;
    const step = (value, index) => ((values[index - 1] ?? null) === null ? `M${point(value, index)}h0` : `L${point(value, index)}`);
    path.setAttribute("d", values.map((value, index) => (value === null ? "" : step(value, index))).join(""));
    svg.setAttribute("aria-label", `At most ${number(top)} in the last ${values.length} seconds`);
    figure.querySelector("b").textContent = latest === null ? "–" : number(latest);
  };
}
