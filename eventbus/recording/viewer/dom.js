"use strict";
// Making elements, and putting numbers into words.

const byId = (id) => document.getElementById(id);

// Strings become text nodes, and nothing on this page is ever parsed as HTML.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

function button(className, label, action, title = "") {
  return Object.assign(element("button", className, label), { type: "button", onclick: action, title });
}

function withData(target, data) {
  Object.assign(target.dataset, data);
  return target;
}

// The button that was pressed is gone, and the keys must go on working from where it was.
function takeFocus(target) {
  if (target.tabIndex < 0) target.tabIndex = -1;
  target.focus({ preventScroll: true });
}

// The views of the first items, and a button that adds those of the next `step`.
function batched(items, draw, first, step) {
  const views = items
    .slice(0, first)
    .map((item) => draw(item))
    .filter(Boolean);
  if (first < items.length) {
    const more = button("more", `Show more (${formatCount(items.length - first)} left)`, () => {
      const next = batched(items.slice(first), draw, step, step);
      more.replaceWith(...next);
      takeFocus(next[0]);
    });
    views.push(more);
  }
  return views;
}

function copyButton(label, getText, title) {
  const made = button("copy", label, copy, title);
  async function copy() {
    made.textContent = (await copyText(getText())) ? "Copied" : "Not allowed";
    setTimeout(() => (made.textContent = label), 1500);
  }
  return made;
}

async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that is served over plain HTTP, or framed in a notebook, has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const worked = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return worked;
  }
}

const formatCount = new Intl.NumberFormat("en", { maximumFractionDigits: 6 }).format;
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const shortCost = (cost) => cost.replace("at least ", "≥ ").replace("cost unknown", "$ ?");
const TIME_UNITS = [
  ["h", 3.6e12],
  ["min", 6e10],
  ["s", 1e9],
  ["ms", 1e6],
  ["µs", 1e3],
];

function formatOffset(nanoseconds) {
  const [unit, scale] = TIME_UNITS.find(([, size]) => Math.abs(nanoseconds) >= size) ?? TIME_UNITS.at(-1);
  return nanoseconds ? `${Number((nanoseconds / scale).toPrecision(3))} ${unit}` : "0";
}

// As in "2026-03-01 09:30:00 UTC".
function formatTime(milliseconds) {
  const iso = new Date(milliseconds).toJSON();
  return iso?.length === 24 ? `${iso.slice(0, 10)} ${iso.slice(11, 19)} UTC` : "unknown time";
}

// As in "2026-03-01 09:00 – 10:00 UTC". Either end may be null.
function formatPeriod(since, until) {
  const isWhole = (size) => since % size === 0 && until % size === 0;
  const length = isWhole(8.64e7) ? 10 : isWhole(6e4) ? 16 : 19;
  // A period of whole days ends with its last one.
  const [from, to] = [since, until - (length === 10)].map((time) => formatTime(time).slice(0, length));
  if (since === null || until === null) return since === null ? `until ${to} UTC` : `since ${from} UTC`;
  return from === to ? `${from} UTC` : `${from} – ${to.replace(from.slice(0, 11), "")} UTC`;
}

const exactNumber = (digits) => JSON.rawJSON?.(digits) ?? digits;

function asText(value) {
  if (typeof value === "string") return value;
  return JSON.stringify(value, (_, item) => (typeof item === "bigint" ? exactNumber(String(item)) : item), 2);
}
