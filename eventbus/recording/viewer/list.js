// Above and below the view, so that scrolling shows no gap.
const SPARE_ROWS = 6;

// Draws only the rows in view, so its cost does not grow with the list. The style sheet gives their height as --row.
class VirtualList {
  #isPicking = false;
  #drawnAt;

  constructor(container, drawRow, onPick) {
    Object.assign(this, { container, drawRow, onPick, items: [], index: -1 });
    this.canvas = container.appendChild(element("div"));
    container.addEventListener("scroll", () => container.scrollTop !== this.#drawnAt && this.draw());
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
    const before = this.index;
    this.index = this.items.indexOf(item);
    this.parentIndex = item?.parent ? this.items.indexOf(item.parent) : -1;
    this.canvas.style.height = `${this.items.length * rowHeight}px`;
    container.scrollTop = this.#scrollTopFor(Math.abs(this.index - before) > 1);
    this.draw();
  }

  // The selected row keeps some of its neighbours in view, and a jump puts it in the middle. A click moves nothing.
  #scrollTopFor(isJump) {
    const { container, rowHeight, pageSize } = this;
    const margin = this.#isPicking ? 0 : Math.min(2, Math.floor((pageSize - 1) / 2)) * rowHeight;
    const top = this.index * rowHeight;
    const [least, most] = [top + rowHeight + margin - container.clientHeight, top - margin];
    const nearest = Math.min(most, Math.max(container.scrollTop, least));
    return isJump && !this.#isPicking && nearest !== container.scrollTop ? (least + most) / 2 : nearest;
  }

  draw() {
    const { container, rowHeight } = this;
    this.#drawnAt = container.scrollTop;
    const first = Math.max(0, Math.floor(container.scrollTop / rowHeight) - SPARE_ROWS);
    const end = first + this.pageSize + 2 * SPARE_ROWS;
    const rows = this.items.slice(first, end).map((_, offset) => this.#row(first + offset));
    // While the selected row is in view, its parent stays at the top.
    const rowsAbove = container.scrollTop / rowHeight;
    const isSelectedInView = this.index >= rowsAbove + 1 && this.index < rowsAbove + this.pageSize;
    if (isSelectedInView && this.parentIndex >= 0 && this.parentIndex < rowsAbove) {
      if (this.parentIndex < first) rows.unshift(this.#row(this.parentIndex));
      const pinned = rows[Math.max(0, this.parentIndex - first)];
      pinned.classList.add("pinned");
      pinned.style.top = "0";
    }
    for (const row of rows) if (!row.style.top) row.style.top = `${row.index * rowHeight}px`;
    this.canvas.replaceChildren(...rows);
    container.setAttribute("aria-activedescendant", `${container.id}-${this.index}`);
  }

  #row(index) {
    const item = this.items[index];
    const row = Object.assign(this.drawRow(item), { index, id: `${this.container.id}-${index}` });
    row.ariaSelected = String(index === this.index);
    row.onclick = (click) => {
      this.#isPicking = true;
      this.onPick(item, click.target);
      this.#isPicking = false;
    };
    return row;
  }
}
