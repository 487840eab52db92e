// Draws only the rows in view, so its cost does not grow with the list. The style sheet gives their height as --row.
class VirtualList {
  constructor(container, drawRow, onPick) {
    Object.assign(this, { container, drawRow, onPick, items: [], index: -1 });
    this.canvas = container.appendChild(element("div"));
    container.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.select(this.items[this.index])).observe(container);
  }

  get rowHeight() {
    return parseFloat(getComputedStyle(this.container).getPropertyValue("--row")) || 28;
  }

  get pageSize() {
    return Math.max(1, Math.floor(this.container.clientHeight / this.rowHeight));
  }

  // The item so many rows from the selected one, or the last in that direction.
  neighbour(rows) {
    return this.items[Math.min(Math.max(this.index + rows, 0), this.items.length - 1)];
  }

  show(items, selected) {
    this.items = items;
    this.select(selected);
  }

  select(item) {
    const { container, rowHeight } = this;
    this.index = this.items.indexOf(item);
    this.canvas.style.height = `${this.items.length * rowHeight}px`;
    const top = this.index * rowHeight;
    container.scrollTop = Math.min(top, Math.max(container.scrollTop, top + rowHeight - container.clientHeight));
    this.draw();
  }

  draw() {
    const { container, rowHeight } = this;
    const first = Math.max(0, Math.floor(container.scrollTop / rowHeight) - 10);
    const rows = this.items.slice(first, first + this.pageSize + 20).map((item, offset) => {
      const index = first + offset;
      const row = this.drawRow(item);
      row.id = `${container.id}-${index}`;
      row.ariaSelected = String(index === this.index);
      row.style.top = `${index * rowHeight}px`;
      row.onclick = (click) => this.onPick(item, click.target);
      return row;
    });
    this.canvas.replaceChildren(...rows);
    container.setAttribute("aria-activedescendant", `${container.id}-${this.index}`);
  }
}
