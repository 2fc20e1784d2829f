// Building elements, for the server's page and the report. Strings become text, never markup.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") {
      for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    } else if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value);
    }
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const html = (tag, properties = {}, ...children) =>
  filled(document.createElement(tag), properties, children);

const svg = (tag, properties = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

const percent = (fraction) => `${100 * fraction}%`;

// One of a row of radio buttons, which the arrow keys step through.
function choice(name, checked, onchange, ...children) {
  const input = html("input", { type: "radio", name, checked, onchange, class: "unseen" });
  return html("label", {}, input, html("span", {}, ...children));
}

const swatch = (colour) => html("i", { class: "swatch", style: { background: colour } });
