// Finding text in what the page shows, and marking it there.

const MAX_MARKS = 500;
const SPANS_A_SLICE = 2000;

class Search {
  #known = new Map();

  constructor(text) {
    this.text = text;
    // Inside JSON, a quote or a backslash is shown with its escape.
    const spellings = [text, JSON.stringify(text).slice(1, -1)];
    const source = spellings.map((one) => one.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
    this.pattern = text ? new RegExp(source, "i") : null;
  }

  positionIn(text) {
    return this.pattern ? text.search(this.pattern) : -1;
  }

  // The text as nodes, with each match in a <mark>.
  marked(text) {
    if (!this.pattern || !text) return [text];
    const nodes = [];
    let from = 0;
    for (const match of text.matchAll(new RegExp(this.pattern, "gi"))) {
      nodes.push(text.slice(from, match.index), element("mark", "", match[0]));
      from = match.index + match[0].length;
      if (nodes.length >= 2 * MAX_MARKS) break;
    }
    return [...nodes, text.slice(from)];
  }

  inValue(value) {
    if (!this.pattern || value === undefined) return false;
    if (!isObject(value)) return this.pattern.test(value === MASK ? "masked" : value);
    return this.#once(value, () => Object.entries(value).some(([key, item]) => this.#inEntry(value, key, item)));
  }

  // Line by line as it is shown, so that a value that many spans share is looked at once.
  #inEntry(container, key, item) {
    const name = Array.isArray(container) ? "" : `${JSON.stringify(key)}: `;
    if (isObject(item) && !isEmpty(item)) return this.pattern.test(name) || this.inValue(item);
    return this.pattern.test(name + (typeof item === "string" ? JSON.stringify(item) : asText(item)));
  }

  inPart(part) {
    if (!this.pattern) return false;
    return (
      this.inValue(part.title) ||
      this.inValue(part.value) ||
      (part.items ?? part.rows ?? []).some((item) => this.inPart(item))
    );
  }

  inNode(node) {
    const row = [
      node.kind,
      node.name,
      node.badge,
      node.state === "error" ? "error" : "",
      node.note,
      node.cost,
      shortCost(node.cost),
    ];
    return this.#once(node, () => this.#inLine(row) || describe(node).some((part) => this.inPart(part)));
  }

  inSummary(run) {
    const { name, verdict, started, duration, usage, cost, hint, causeTitle, causeText, tags, feedback } = run;
    const texts = [name, verdict, started, duration, usage, shortCost(cost), hint, causeTitle, causeText];
    return this.#inLine([...texts, ...tags, ...feedback.map(feedbackLabel)]);
  }

  #inLine(texts) {
    return Boolean(this.pattern?.test(texts.filter(Boolean).join(" ")));
  }

  #once(subject, look) {
    if (!this.#known.has(subject)) this.#known.set(subject, look());
    return this.#known.get(subject);
  }

  // Yields how far it is now and then, so that the caller can let the page breathe. Returns the runs that match.
  *findRuns(runs, earlier) {
    // One more letter can only narrow a search.
    this.misses = earlier.text && this.text.includes(earlier.text) ? new Set(earlier.misses) : new Set();
    if (!this.pattern) return runs;
    let spans = 0;
    for (const [index, run] of runs.entries()) {
      if (this.misses.has(run) || this.inSummary(run)) continue;
      if (spans > SPANS_A_SLICE) {
        spans = 0;
        yield index / runs.length;
      }
      if (!run.nodes.some((node) => ++spans && this.inNode(node))) this.misses.add(run);
    }
    return runs.filter((run) => !this.misses.has(run));
  }
}

let search = new Search("");
const markedSpan = (className, text) => text && element("span", className, search.marked(text));
