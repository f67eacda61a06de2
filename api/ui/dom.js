// Text only ever becomes text nodes, so nothing that a model or a user wrote is read as markup.

export const find = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
