"use strict";

const byId = (id) => document.getElementById(id);

// Strings become text nodes, and nothing on this page is ever parsed as HTML.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function button(label, action) {
  const made = element("button", "", label);
  made.type = "button";
  made.onclick = action;
  return made;
}

function withData(target, data) {
  Object.assign(target.dataset, data);
  return target;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function formatOffset(milliseconds) {
  const units = [["h", 3.6e6], ["min", 6e4], ["s", 1e3], ["ms", 1], ["µs", 1e-3]];
  const [unit, scale] = units.find(([, size]) => Math.abs(milliseconds) >= size) ?? units.at(-1);
  return milliseconds ? `${Number((milliseconds / scale).toPrecision(3))} ${unit}` : "0";
}

// Draws only the rows in view, so its cost does not grow with the list.
class VirtualList {
  constructor(container, rowHeight, drawRow, onSelect) {
    Object.assign(this, { container, rowHeight, drawRow, onSelect, items: [], index: -1 });
    this.canvas = container.appendChild(element("div"));
    container.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(container);
  }

  get selected() {
    return this.items[this.index];
  }

  get pageSize() {
    return Math.max(1, Math.floor(this.container.clientHeight / this.rowHeight));
  }

  show(items, selected) {
    this.items = items;
    this.canvas.style.height = `${items.length * this.rowHeight}px`;
    this.select(items.indexOf(selected));
  }

  select(index) {
    this.index = Math.min(Math.max(index, 0), this.items.length - 1);
    this.onSelect(this.selected);
    const { container, rowHeight } = this;
    const top = this.index * rowHeight;
    container.scrollTop = Math.min(top, Math.max(container.scrollTop, top + rowHeight - container.clientHeight));
    this.draw();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.container.scrollTop / this.rowHeight) - 10);
    const rows = this.items.slice(first, first + this.pageSize + 20).map((item, offset) => {
      const index = first + offset;
      const row = this.drawRow(item);
      row.id = `${this.container.id}-${index}`;
      row.ariaSelected = String(index === this.index);
      Object.assign(row.style, { top: `${index * this.rowHeight}px`, height: `${this.rowHeight}px` });
      row.onclick = () => this.select(index);
      return row;
    });
    this.canvas.replaceChildren(...rows);
    this.container.setAttribute("aria-activedescendant", `${this.container.id}-${this.index}`);
  }
}
